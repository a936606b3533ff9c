// The loops over time. A block runs one sample, and its first SIZE threads each own one unit.
// A step's inputs are requested one step ahead, so that they arrive while the block multiplies.
#pragma once

#include "cuda_product.h"

extern __shared__ float4 shared_memory[];

namespace {

constexpr int SIZE = JC_SIZE;
constexpr int32_t DROPPED = 1, RESET = 2;  // The bits of a step's flags.

// What both loops are given. The shapes are those in backend.py.
struct Sequences {
  const float4* weights;
  const float* units;
  const int32_t* flags;
  int64_t steps;
  bool reverse;

  // Where the i-th step of this block's sample lies, in the direction of travel.
  JC_INLINE int64_t position(int64_t i) const {
    return blockIdx.x * steps + (reverse ? steps - 1 - i : i);
  }
};

struct Forward : Sequences {
  const float *from_x, *state, *initial;  // `from_x` is the drives without their products with h.
  float *ys, *last, *states, *drives;     // The last two may be null.
};

struct Backward : Sequences {
  const float *states, *drives, *d_ys, *d_last;
  float *d_drives, *d_state, *d_initial, *d_units;  // Each sample has its own `d_units`.
};

// One unit's values in an array of shape (..., ROWS, SIZE).
template <int ROWS>
struct Column {
  float values[ROWS ? ROWS : 1] = {};

  JC_INLINE float& operator[](int row) { return values[row]; }

  JC_INLINE void load(const float* array, int64_t index) {
#pragma unroll
    for (int row = 0; row < ROWS; ++row) values[row] = array[offset(index, row)];
  }

  JC_INLINE void store(float* array, int64_t index) const {
#pragma unroll
    for (int row = 0; row < ROWS; ++row) array[offset(index, row)] = values[row];
  }

  JC_INLINE void operator+=(const Column& other) {
#pragma unroll
    for (int row = 0; row < ROWS; ++row) values[row] += other.values[row];
  }

  static JC_INLINE int64_t offset(int64_t index, int row) {
    return (index * ROWS + row) * SIZE + threadIdx.x;
  }
};

using State = Column<cell::PARTS>;
using Drives = Column<cell::DRIVES>;
using Output = Column<1>;

struct ForwardStep {
  int32_t flags = 0;
  Drives drives;

  JC_INLINE void load(const Forward& job, int64_t at) {
    flags = job.flags[at];
    drives.load(job.from_x, at);
  }
};

struct BackwardStep {
  int32_t flags = 0;
  State state;
  Drives drives;
  Output d_y;

  JC_INLINE void load(const Backward& job, int64_t at) {
    flags = job.flags[at];
    state.load(job.states, at);
    drives.load(job.drives, at);
    d_y.load(job.d_ys, at);
  }
};

__global__ void __launch_bounds__(THREADS, 1) forward_loop(const Forward job) {
  Product<false> product(job.weights, shared_memory);
  const bool owns_unit = threadIdx.x < SIZE;
  Column<cell::UNITS> units;
  State state;
  ForwardStep ahead;
  if (owns_unit) {
    units.load(job.units, 0);
    state.load(job.state, blockIdx.x);
    ahead.load(job, job.position(0));
  }

  for (int64_t i = 0; i < job.steps; ++i) {
    ForwardStep step = ahead;
    if (owns_unit) {
      if (step.flags & RESET) state.load(job.initial, blockIdx.x);
      product.set(0, state[0]);
      if (i + 1 < job.steps) ahead.load(job, job.position(i + 1));
    }
    float from_h[cell::GATES];
    product.multiply(from_h);
    if (!owns_unit) continue;

#pragma unroll
    for (int d = 0; d < cell::DRIVES; ++d) {
      if (cell::h_gate(d) >= 0) step.drives[d] += from_h[cell::h_gate(d)];
    }
    const int64_t at = job.position(i);
    if (job.states) state.store(job.states, at);
    if (job.drives) step.drives.store(job.drives, at);
    State next;
    cell::update(state.values, step.drives.values, units.values, next.values);
    Output y;
    if (!(step.flags & DROPPED)) {
      state = next;
      y[0] = next[0];
    }
    y.store(job.ys, at);
  }
  if (owns_unit) state.store(job.last, blockIdx.x);
}

__global__ void __launch_bounds__(THREADS, 1) backward_loop(const Backward job) {
  Product<true> product(job.weights, shared_memory);
  const bool owns_unit = threadIdx.x < SIZE;
  Column<cell::UNITS> units;
  Column<cell::TRAINED_UNITS> d_units;
  State d_state, d_initial;
  BackwardStep ahead;
  if (owns_unit) {
    units.load(job.units, 0);
    d_state.load(job.d_last, blockIdx.x);
    ahead.load(job, job.position(job.steps - 1));
  }

  for (int64_t i = job.steps - 1; i >= 0; --i) {
    const BackwardStep step = ahead;
    if (owns_unit) {
      if (i > 0) ahead.load(job, job.position(i - 1));
      // A dropped step pulls back zeros, so that what is not finite spreads as in the scan.
      State d_next, d_before;
      if (!(step.flags & DROPPED)) {
        d_next = d_state;
        d_next[0] += step.d_y.values[0];
        d_state = State{};
      }
      Drives d_drives;
      Column<cell::TRAINED_UNITS> d_own;
      cell::pullback(step.state.values, step.drives.values, units.values, d_next.values,
                     d_before.values, d_drives.values, d_own.values);
#pragma unroll
      for (int d = 0; d < cell::DRIVES; ++d) {
        if (cell::h_gate(d) >= 0) product.set(cell::h_gate(d), d_drives[d]);
      }
      d_drives.store(job.d_drives, job.position(i));
      d_state += d_before;
      d_units += d_own;
    }
    float d_h[cell::GATES];
    product.multiply(d_h);
    if (!owns_unit) continue;

#pragma unroll
    for (int gate = 0; gate < cell::GATES; ++gate) d_state[0] += d_h[gate];
    if (step.flags & RESET) {
      d_initial += d_state;
      d_state = State{};
    }
  }
  if (owns_unit) {
    d_state.store(job.d_state, blockIdx.x);
    d_initial.store(job.d_initial, blockIdx.x);
    d_units.store(job.d_units, blockIdx.x);
  }
}

}  // namespace
