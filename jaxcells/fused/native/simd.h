// The widest vector of floats that the processor has, and what needs its own instructions.
#pragma once

#include <stdint.h>
#include <string.h>

#if defined(__SSE2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define JC_INLINE inline __attribute__((always_inline))
#define JC_UNROLL _Pragma("GCC unroll 16")

namespace simd {

#if defined(__AVX512F__)
constexpr int LANES = 16, REGISTERS = 32;
#elif defined(__AVX__)
constexpr int LANES = 8, REGISTERS = 16;
#elif defined(__aarch64__)
constexpr int LANES = 4, REGISTERS = 32;
#else
constexpr int LANES = 4, REGISTERS = 16;
#endif

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t Bits __attribute__((vector_size(4 * LANES)));
typedef float Unaligned __attribute__((vector_size(4 * LANES), aligned(4)));

JC_INLINE Floats all(float x) { return x - Floats{}; }
JC_INLINE Floats load(const float* from) { return *reinterpret_cast<const Unaligned*>(from); }
JC_INLINE void store(float* to, Floats x) { *reinterpret_cast<Unaligned*>(to) = x; }

// Which lanes are among the first `count`.
JC_INLINE Ints first_lanes(int count) {
  static constexpr int32_t INDICES[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  Ints index;
  memcpy(&index, INDICES, sizeof index);
  return index < count;
}

// The first `count` lanes, and zeros. No other memory is touched.
JC_INLINE Floats load(const float* from, int count) {
  if (count == LANES) return load(from);
#if defined(__AVX512F__)
  return _mm512_maskz_loadu_ps((1u << count) - 1, from);
#elif defined(__AVX__)
  return _mm256_maskload_ps(from, (__m256i)first_lanes(count));
#else
  Floats x{};
  memcpy(&x, from, count * sizeof(float));
  return x;
#endif
}

JC_INLINE void store(float* to, Floats x, int count) {
  if (count == LANES) return store(to, x);
#if defined(__AVX512F__)
  _mm512_mask_storeu_ps(to, (1u << count) - 1, x);
#elif defined(__AVX__)
  _mm256_maskstore_ps(to, (__m256i)first_lanes(count), x);
#else
  memcpy(to, &x, count * sizeof(float));
#endif
}

JC_INLINE Floats square_root(Floats x) {
#if defined(__AVX512F__)
  return _mm512_sqrt_ps(x);
#elif defined(__AVX__)
  return _mm256_sqrt_ps(x);
#elif defined(__SSE2__)
  return _mm_sqrt_ps(x);
#elif defined(__aarch64__)
  return (Floats)vsqrtq_f32((float32x4_t)x);
#else
  for (int i = 0; i < LANES; ++i) x[i] = __builtin_sqrtf(x[i]);
  return x;
#endif
}

// A NaN stays one.
JC_INLINE Floats clamp(Floats x, float low, float high) {
#if defined(__AVX512F__)
  return _mm512_min_ps(all(high), _mm512_max_ps(all(low), x));
#elif defined(__AVX__)
  return _mm256_min_ps(all(high), _mm256_max_ps(all(low), x));
#else
  return x < low ? all(low) : x > high ? all(high) : x;
#endif
}

// Adding this rounds a small number to an integer, which the low bits of the sum then hold.
constexpr float ROUNDER = 0x1.8p23f;

// x 2^n, for a whole n between -250 and 250.
JC_INLINE Floats scale(Floats x, Floats n) {
#if defined(__AVX512F__)
  return _mm512_scalef_ps(x, n);
#else
  const Ints whole = (Ints)((Bits)(n + ROUNDER) - (Bits)all(ROUNDER)), half = whole >> 1;
  return x * (Floats)(((Bits)half + 127) << 23) * (Floats)(((Bits)(whole - half) + 127) << 23);
#endif
}

}  // namespace simd
