// Matrix products. An entry's terms are added in an order that depends on nothing but their number.
#pragma once

#include "simd.h"

namespace cpu {

using simd::Floats;
using simd::LANES;

constexpr int64_t min(int64_t a, int64_t b) { return a < b ? a : b; }
constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

template <class T>
struct Rows {
  T* data;
  int64_t stride;

  T* operator[](int64_t row) const { return data + row * stride; }
  Rows from(int64_t row, int64_t column = 0) const { return {(*this)[row] + column, stride}; }
  Rows every(int64_t step) const { return {data, stride * step}; }
  operator Rows<const T>() const { return {data, stride}; }
};

// Weights come as panels of so many columns, each of which is contiguous. See cpu.py.
constexpr int PANEL = 64;
constexpr int TILE_VECTORS = 4, TILE_ROWS = simd::REGISTERS == 32 ? 6 : 3;
// So many rows of a panel stay in the first cache while all rows on the left pass by.
constexpr int DEPTH_BLOCK = 96;
alignas(64) constexpr float ZEROS[PANEL] = {};

// out = start + left right. The entry (i, k) on the left is `left[i][k * left_step]`.
struct Product {
  Rows<float> out;
  Rows<const float> start, left, right;
  int64_t left_step;
};

template <int ROWS, int VECTORS>
void multiply_tile(const Product& product, int64_t row, int64_t column, int64_t depth) {
  const Rows<const float> left = product.left.from(row), right = product.right.from(0, column);
  Floats sums[ROWS][VECTORS] = {};
  for (int64_t k = 0; k < depth; ++k) {
    Floats factors[ROWS];
    JC_UNROLL for (int i = 0; i < ROWS; ++i) factors[i] = simd::all(left[i][k * product.left_step]);
    JC_UNROLL for (int j = 0; j < VECTORS; ++j) {
      const Floats entries = simd::load(right[k] + j * LANES);
      JC_UNROLL for (int i = 0; i < ROWS; ++i) sums[i][j] += factors[i] * entries;
    }
  }
  const Rows<const float> start = product.start.from(row, column);
  const Rows<float> out = product.out.from(row, column);
  JC_UNROLL for (int i = 0; i < ROWS; ++i) {
    JC_UNROLL for (int j = 0; j < VECTORS; ++j) {
      simd::store(out[i] + j * LANES, simd::load(start[i] + j * LANES) + sums[i][j]);
    }
  }
}

using Tile = void (*)(const Product&, int64_t, int64_t, int64_t);

template <int ROWS = TILE_ROWS, int VECTORS = TILE_VECTORS>
JC_INLINE Tile tile_for(int64_t rows, int64_t vectors) {
  if constexpr (VECTORS > 1) {
    if (vectors < VECTORS) return tile_for<ROWS, VECTORS - 1>(rows, vectors);
  }
  if constexpr (ROWS > 1) {
    if (rows < ROWS) return tile_for<ROWS - 1, VECTORS>(rows, vectors);
  }
  return multiply_tile<ROWS, VECTORS>;
}

// For whole vectors of columns, and at most a panel of them.
inline void multiply_panel(Product product, int64_t rows, int64_t depth, int64_t columns) {
  for (;;) {
    const int64_t block = min(DEPTH_BLOCK, depth);
    for (int64_t row = 0, height; row < rows; row += height) {
      // The last two tiles share their rows evenly, because a low tile is slow.
      const int64_t rest = rows - row;
      height = rest <= TILE_ROWS ? rest : min(TILE_ROWS, (rest + 1) / 2);
      for (int64_t column = 0; column < columns; column += TILE_VECTORS * LANES) {
        tile_for(height, (columns - column) / LANES)(product, row, column, block);
      }
    }
    if ((depth -= block) == 0) return;
    product.start = product.out;
    product.left = product.left.from(0, block * product.left_step);
    product.right = product.right.from(block);
  }
}

struct Panels {
  const float* data;  // (panels, depth, PANEL)
  int64_t depth, columns;
};

// out = start + left right. A `start` without data is 0.
inline void multiply(Rows<float> out, Rows<const float> start, Rows<const float> left,
                     const Panels& right, int64_t rows) {
  for (int64_t column = 0; column < right.columns; column += PANEL) {
    const Product product{out.from(0, column),
                          start.data ? start.from(0, column) : Rows<const float>{ZEROS, 0},
                          left,
                          {right.data + column * right.depth, PANEL},
                          1};
    multiply_panel(product, rows, right.depth, min(PANEL, right.columns - column));
  }
}

}  // namespace cpu
