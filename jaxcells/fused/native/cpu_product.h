// Matrix products. An entry's terms are added in an order that depends on nothing but their number.
#pragma once

#include "cpu_memory.h"

namespace cpu {

// A matrix in panels of LINE columns, so that a product reads it from front to back.
struct Panels {
  const float* data;  // (columns / LINE, pitch, LINE), of which `depth` rows are in use
  int64_t depth, columns, pitch = depth;

  // Of several such matrices, one after another.
  Panels operator[](int64_t index) const {
    return {data + index * pitch * columns, depth, columns, pitch};
  }
};

// out = start + left right, for so many rows. A `start` without data is 0.
struct Product {
  Rows<float> out;
  Rows<const float> start, left;
  Panels right;
  int64_t rows;
  int64_t left_step = 1;  // The entry (i, k) on the left is `left[i][k * left_step]`.
};

void multiply(const Product& product, Prefetch meanwhile = {});

}  // namespace cpu
