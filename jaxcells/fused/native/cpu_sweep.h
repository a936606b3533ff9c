// What the way forward and the way back share. The arrays are described in cpu.py and backend.py.
#pragma once

#include "cpu_product.h"
#include "ffi.h"
#include "simd_functions.h"
#include "threads.h"
// After the functions that it calls.
#include "cell.h"

namespace cpu {

using cell::DRIVES;
using cell::GATES;
using cell::PARTS;

// The first GATES drives read x, and the last GATES read h.
constexpr int FIRST_H_DRIVE = DRIVES - GATES;

inline void copy(float* to, const float* from, int64_t count) {
  memcpy(to, from, count * sizeof(float));
}

inline void clear(float* data, int64_t count) {
  if (count) memset(data, 0, count * sizeof(float));
}

// Consecutive samples, which one thread takes through the steps together.
struct Group {
  int64_t first, count;

  int64_t end() const { return first + count; }
};

struct Sweep {
  enum Argument { WEIGHT_X, WEIGHT_H, BIAS, UNITS, XS, KEEP, RESET, SHARED_ARGUMENTS };

  // With more samples than this, a group's drives would not stay in the cache.
  static constexpr int64_t LARGEST_GROUP = 48;

  explicit Sweep(const ffi::Call& call)
      : batch(call.argument(XS).dim(0)),
        steps(call.argument(XS).dim(1)),
        inputs(call.argument(XS).dim(2)),
        size(call.attribute<int64_t>("size")),
        padded(call.argument(BIAS).dim(1)),
        reverse(call.attribute<bool>("reverse")),
        weight_x{call.argument(WEIGHT_X).data(), inputs, GATES * padded},
        weight_h{call.argument(WEIGHT_H).data(), size, GATES * padded},
        bias(call.argument(BIAS).data()),
        units(call.argument(UNITS).data()),
        xs{call.argument(XS).data(), inputs},
        keep(call.argument(KEEP).data<bool>()),
        reset(call.argument(RESET).data<bool>()) {}

  // Where a sample's step is, in the arrays that have a row for each.
  int64_t place(int64_t sample, int64_t step) const {
    return sample * steps + (reverse ? steps - 1 - step : step);
  }

  bool keeps(int64_t place) const { return !keep || keep[place]; }
  bool resets(int64_t place) const { return reset && reset[place]; }

  // The multiply-adds of one step of the batch. The gates cost about as much as 32 more inputs.
  int64_t work_of_step() const { return batch * GATES * padded * (inputs + size + 32); }

  template <class Body>
  void for_each_group(threads::Pool& pool, int64_t step_count, const Body& body) const {
    const int64_t threads = pool.threads_for(step_count * work_of_step());
    const int64_t groups = min(batch, threads * ceil_div(batch, threads * LARGEST_GROUP));
    pool.for_each(groups, threads, [&](int64_t group) {
      const int64_t first = batch * group / groups;
      body(Group{first, batch * (group + 1) / groups - first});
    });
  }

  void compute_drives(Rows<float> drives, Rows<const float> x, Rows<const float> h,
                      int64_t rows) const {
    multiply(drives, {bias, 0}, x, weight_x, rows);
    if constexpr (FIRST_H_DRIVE > 0) {
      for (int64_t row = 0; row < rows; ++row) {
        copy(drives[row] + GATES * padded, bias + GATES * padded, FIRST_H_DRIVE * padded);
      }
    }
    const Rows<float> reading_h = drives.from(0, FIRST_H_DRIVE * padded);
    multiply(reading_h, reading_h, h, weight_h, rows);
  }

  const int64_t batch, steps, inputs, size, padded;
  const bool reverse;
  const Panels weight_x, weight_h;
  const float *const bias, *const units;
  const Rows<const float> xs;
  const bool *const keep, *const reset;
};

// One vector of the units, in arrays that have several rows of units.
struct Lanes {
  int64_t unit;
  int count;

  template <int ROWS>
  JC_INLINE void load(Floats* values, const float* from, int64_t stride) const {
    JC_UNROLL for (int i = 0; i < ROWS; ++i) {
      values[i] = simd::load(from + i * stride + unit, count);
    }
  }

  template <int ROWS>
  JC_INLINE void store(float* to, int64_t stride, const Floats* values) const {
    JC_UNROLL for (int i = 0; i < ROWS; ++i) simd::store(to + i * stride + unit, values[i], count);
  }

  template <int ROWS>
  JC_INLINE void prefetch(const float* from, int64_t stride) const {
    JC_UNROLL for (int i = 0; i < ROWS; ++i) __builtin_prefetch(from + i * stride + unit, 0, 2);
  }

  // For arrays whose rows are padded.
  JC_INLINE Lanes whole() const { return {unit, LANES}; }
};

}  // namespace cpu
