// Rows with a value for each unit, as the generated cell.h reads and writes them.
#pragma once

#include "cpu_memory.h"
#include "simd_functions.h"

namespace cpu {

using simd::Floats;
using simd::LANES;

// One vector of the units. The last may be partly empty.
struct Lanes {
  int64_t unit, size;

  JC_INLINE explicit Lanes(int64_t size) : unit(0), size(size) {}
  JC_INLINE explicit operator bool() const { return unit < size; }
  JC_INLINE void operator++() { unit += LANES; }
  JC_INLINE uint64_t index() const { return uint64_t(unit) / LANES; }

  JC_INLINE int count() const {
    return __builtin_expect(size - unit >= LANES, 1) ? LANES : size - unit;
  }

  template <class T>
  JC_INLINE Floats load(const T* row) const {
    return simd::load(row + unit, count());
  }

  JC_INLINE void store(float* row, Floats x) const { simd::store(row + unit, x, count()); }
  JC_INLINE void add(float* row, Floats x) const { store(row, load(row) + x); }

  // For a sum over the units.
  JC_INLINE Floats only_units(Floats x) const {
    return count() == LANES ? x : simd::first_lanes(count()) ? x : Floats{};
  }
};

// The rows of a tangent, in each of several directions.
template <class T>
struct Directions {
  Rows<T> rows;
  int64_t apart;

  JC_INLINE T* operator[](int64_t row) const { return rows[row]; }
  JC_INLINE void operator++() { rows.data += apart; }
};

inline void copy(float* to, const float* from, int64_t count) {
  memcpy(to, from, count * sizeof(float));
}

inline void clear(float* data, int64_t count) {
  if (count) memset(data, 0, count * sizeof(float));
}

// to = start + gain x. Without data, `start` is 0 and `gain` is 1.
inline void scale(float* to, const float* start, const float* gain, const float* x, int64_t count) {
  for (Lanes lanes(count); lanes; ++lanes) {
    const Floats term = gain ? lanes.load(gain) * lanes.load(x) : lanes.load(x);
    lanes.store(to, start ? lanes.load(start) + term : term);
  }
}

inline void add(float* to, const float* x, int64_t count) { scale(to, to, nullptr, x, count); }

}  // namespace cpu
