// A block's product of the recurrent weights with a vector that changes at every step.
//
// Thread (slice, unit) sums its slice of the terms of that unit, for all gates. The terms come in
// quads, and a thread has every SLICES-th quad. It holds its first QUADS_IN_REGISTERS in
// registers and the next QUADS_IN_SHARED in shared memory, and reads the rest at every step.
// A warp lies within one slice, so it reads adjacent weights, and one quad of the vector.
#pragma once

namespace {

constexpr int WIDTH = JC_WIDTH;  // The units, padded with zeros to whole warps.
constexpr int SLICES = JC_SLICES;
constexpr int QUADS_IN_REGISTERS = JC_QUADS_IN_REGISTERS;
constexpr int QUADS_IN_SHARED = JC_QUADS_IN_SHARED;

constexpr int THREADS = SLICES * WIDTH;
constexpr int QUADS = WIDTH / 4 / SLICES;
constexpr int QUADS_ON_CHIP = QUADS_IN_REGISTERS + QUADS_IN_SHARED;
static_assert(WIDTH % 32 == 0 && WIDTH % (4 * SLICES) == 0 && QUADS_ON_CHIP <= QUADS);

// The parts of shared memory, in floats.
constexpr int SHARED_WEIGHTS = QUADS_IN_SHARED * cell::GATES * THREADS * 4;
constexpr int SHARED_VECTORS = cell::GATES * WIDTH;
constexpr int SHARED_SUMS = (SLICES - 1) * cell::GATES * WIDTH;
constexpr int SHARED_BYTES = (SHARED_WEIGHTS + SHARED_VECTORS + SHARED_SUMS) * sizeof(float);
static_assert(SHARED_BYTES == JC_SHARED_BYTES);

// An array cannot be empty.
constexpr int REGISTER_ROWS = QUADS_IN_REGISTERS ? QUADS_IN_REGISTERS : 1;

// On the way forward all gates multiply h. On the way back each multiplies its own cotangent.
// Loops over shared memory stay rolled, since their loads would pile up and spill registers.
template <bool VECTOR_FOR_EACH_GATE>
class Product {
 public:
  // `weights` is (WIDTH / 4, GATES, WIDTH): a quad of terms, the gate, the unit.
  JC_INLINE Product(const float4* weights, float4* shared)
      : slice_(threadIdx.x / WIDTH),
        unit_(threadIdx.x % WIDTH),
        weights_(weights),
        shared_(shared) {
#pragma unroll 1
    for (int quad = QUADS_IN_REGISTERS; quad < QUADS_ON_CHIP; ++quad) {
      for (int gate = 0; gate < cell::GATES; ++gate) in_shared(quad, gate) = in_global(quad, gate);
    }
#pragma unroll
    for (int quad = 0; quad < QUADS_IN_REGISTERS; ++quad) {
#pragma unroll
      for (int gate = 0; gate < cell::GATES; ++gate) held_[quad][gate] = in_global(quad, gate);
    }
    if (slice_ == 0) {
      for (int gate = 0; gate < cell::GATES; ++gate) set(gate, 0);
    }
  }

  // A thread of slice 0 gives its unit's element of a vector.
  JC_INLINE void set(int vector, float value) { vectors()[vector * WIDTH + unit_] = value; }

  // All threads must call this. Those of slice 0 get their unit's sum for each gate.
  JC_INLINE void multiply(float (&sums)[cell::GATES]) {
    __syncthreads();
    sum_own_slice(sums);
    if (slice_ > 0) {
#pragma unroll
      for (int gate = 0; gate < cell::GATES; ++gate) partial_sum(slice_, gate) = sums[gate];
    }
    __syncthreads();
    if (slice_ > 0) return;
#pragma unroll
    for (int slice = 1; slice < SLICES; ++slice) {
#pragma unroll
      for (int gate = 0; gate < cell::GATES; ++gate) sums[gate] += partial_sum(slice, gate);
    }
  }

 private:
  JC_INLINE void sum_own_slice(float (&sums)[cell::GATES]) {
#pragma unroll
    for (int gate = 0; gate < cell::GATES; ++gate) sums[gate] = 0;
#pragma unroll
    for (int quad = 0; quad < QUADS_IN_REGISTERS; ++quad) {
      add(sums, quad, [&](int gate) { return held_[quad][gate]; });
    }
#pragma unroll 1
    for (int quad = QUADS_IN_REGISTERS; quad < QUADS_ON_CHIP; ++quad) {
      add(sums, quad, [&](int gate) { return in_shared(quad, gate); });
    }
#pragma unroll 2
    for (int quad = QUADS_ON_CHIP; quad < QUADS; ++quad) {
      add(sums, quad, [&](int gate) { return in_global(quad, gate); });
    }
  }

  template <class Weight>
  JC_INLINE void add(float (&sums)[cell::GATES], int quad, Weight weight_of) {
#pragma unroll
    for (int gate = 0; gate < cell::GATES; ++gate) {
      const float* vector = vectors() + (VECTOR_FOR_EACH_GATE ? gate * WIDTH : 0);
      const float4 v = reinterpret_cast<const float4*>(vector)[quad * SLICES + slice_];
      const float4 w = weight_of(gate);
      sums[gate] = fmaf(w.w, v.w, fmaf(w.z, v.z, fmaf(w.y, v.y, fmaf(w.x, v.x, sums[gate]))));
    }
  }

  JC_INLINE float4 in_global(int quad, int gate) const {
    return weights_[(int64_t{quad * SLICES + slice_} * cell::GATES + gate) * WIDTH + unit_];
  }

  // Only the thread that wrote one of these reads it.
  JC_INLINE float4& in_shared(int quad, int gate) {
    return shared_[((quad - QUADS_IN_REGISTERS) * cell::GATES + gate) * THREADS + threadIdx.x];
  }

  JC_INLINE float* vectors() { return reinterpret_cast<float*>(shared_) + SHARED_WEIGHTS; }

  JC_INLINE float& partial_sum(int slice, int gate) {
    return vectors()[SHARED_VECTORS + ((slice - 1) * cell::GATES + gate) * WIDTH + unit_];
  }

  const int slice_, unit_;
  const float4* const weights_;
  float4* const shared_;
  float4 held_[REGISTER_ROWS][cell::GATES];
};

}  // namespace
