// Rows of an array, scratch memory, and getting memory ready before it is needed.
#pragma once

#include <stdlib.h>
#include <sys/mman.h>

#include "ffi.h"

namespace cpu {

constexpr int64_t LINE = 16;  // floats in a cache line, and in the widest vector

constexpr int64_t min(int64_t a, int64_t b) { return a < b ? a : b; }
constexpr int64_t max(int64_t a, int64_t b) { return a > b ? a : b; }
constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

struct Range {
  int64_t first, count;

  // One of so many nearly equal parts of [0, total).
  static Range part(int64_t index, int64_t parts, int64_t total) {
    const int64_t first = total * index / parts;
    return {first, total * (index + 1) / parts - first};
  }

  int64_t end() const { return first + count; }
};

template <class T>
struct Rows {
  T* data;  // null for an absent array
  int64_t stride;

  T* operator[](int64_t row) const { return data + row * stride; }
  Rows from(int64_t row, int64_t column = 0) const { return {(*this)[row] + column, stride}; }
  Rows every(int64_t step) const { return {data, stride * step}; }
  explicit operator bool() const { return data; }
  operator Rows<const T>() const { return {data, stride}; }
};

// What one thread needs for one piece of work. It does not grow with the batch or the length.
class Scratch {
 public:
  Scratch() = default;
  Scratch(const Scratch&) = delete;

  ~Scratch() {
    while (count_) free(blocks_[--count_]);
  }

  // A row takes an odd number of cache lines, so that rows do not compete for the same sets.
  Rows<float> take(int64_t rows, int64_t width) {
    const int64_t stride = (ceil_div(width, LINE) | 1) * LINE;
    void* block = aligned_alloc(LINE * sizeof(float), max(rows, 1) * stride * sizeof(float));
    failed |= !block;
    return {static_cast<float*>(blocks_[count_++] = block), stride};
  }

  bool failed = false;

 private:
  void* blocks_[8];
  int count_ = 0;
};

// A large result is often fresh from the system. Faulting it in by pages of 4 kB can take a third
// of a gradient's time.
inline float* in_huge_pages(ffi::Buffer result) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t PAGE = 2 << 20;
  const uintptr_t start = reinterpret_cast<uintptr_t>(result.data());
  const uintptr_t first = (start + PAGE - 1) & -PAGE;
  const uintptr_t end = (start + result.size() * sizeof(float)) & -PAGE;
  if (first < end) madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
#endif
  return result.data();
}

// The rows that the next step will touch. A product fetches a few of their lines after each of its
// tiles, so that memory is busy while the arithmetic is.
class Prefetch {
 public:
  // The row of each of so many samples, `apart` rows from one to the next.
  template <class T>
  void add(Rows<T> array, int64_t first, int64_t apart, int64_t samples) {
    if (!array) return;
    const int64_t width = array.stride * sizeof(T);
    const char* row = reinterpret_cast<const char*>(array[first]);
    arrays_[count_++] = {row, width, width * apart, samples};
    lines_ += samples * ceil_div(width, BYTES);
  }

  void spread_over(int64_t turns) { share_ = ceil_div(lines_, turns); }

  void take_turn() {
    for (int64_t left = share_; left > 0 && count_;) {
      Array& array = arrays_[count_ - 1];
      const int64_t end = min(array.width, offset_ + left * BYTES);
      for (; offset_ < end; offset_ += BYTES, --left) __builtin_prefetch(array.row + offset_, 0, 2);
      if (offset_ < array.width) return;
      offset_ = 0;
      array.row += array.apart;
      count_ -= !--array.samples;
    }
  }

 private:
  static constexpr int64_t BYTES = LINE * sizeof(float);

  struct Array {
    const char* row;
    int64_t width, apart, samples;
  } arrays_[5];
  int count_ = 0;
  int64_t lines_ = 0, share_ = 0, offset_ = 0;
};

}  // namespace cpu
