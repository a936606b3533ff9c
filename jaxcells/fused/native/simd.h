// The widest vector of floats that the processor has, and what needs its own instructions. Those
// are the builtins that GCC and Clang share, since <immintrin.h> alone takes 0.6 s to compile.
#pragma once

#include <stdint.h>
#include <string.h>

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
  return __builtin_ia32_loadups512_mask(from, Floats{}, (1u << count) - 1);
#elif defined(__AVX__)
  return __builtin_ia32_maskloadps256(reinterpret_cast<const Floats*>(from), first_lanes(count));
#else
  Floats x{};
  memcpy(&x, from, count * sizeof(float));
  return x;
#endif
}

JC_INLINE void store(float* to, Floats x, int count) {
  if (count == LANES) return store(to, x);
#if defined(__AVX512F__)
  __builtin_ia32_storeups512_mask(to, x, (1u << count) - 1);
#elif defined(__AVX__)
  __builtin_ia32_maskstoreps256(reinterpret_cast<Floats*>(to), first_lanes(count), x);
#else
  memcpy(to, &x, count * sizeof(float));
#endif
}

// Booleans as 0 and 1. Each word goes to four lanes, and each of those picks its byte.
JC_INLINE Floats load(const bool* from, int count) {
  static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__);
  uint32_t words[LANES / 4] = {};
  count == LANES ? memcpy(words, from, LANES) : memcpy(words, from, count);
  Bits spread, bytes;
  JC_UNROLL for (int i = 0; i < LANES; ++i) spread[i] = words[i / 4], bytes[i] = 0xffu << i % 4 * 8;
  return (spread & bytes) != 0 ? all(1) : Floats{};
}

JC_INLINE Floats square_root(Floats x) {
  for (int i = 0; i < LANES; ++i) x[i] = __builtin_sqrtf(x[i]);
  return x;
}

// The sum of the lanes, in every lane.
JC_INLINE Floats total(Floats x) {
  JC_UNROLL for (int half = LANES / 2; half > 0; half /= 2) {
    JC_UNROLL for (int i = 0; i < half; ++i) x[i] += x[i + half];
  }
  return all(x[0]);
}

// A NaN stays one.
JC_INLINE Floats clamp(Floats x, float low, float high) {
#if defined(__AVX__) && !defined(__AVX512F__)
  return __builtin_ia32_minps256(all(high), __builtin_ia32_maxps256(all(low), x));
#else
  return x < low ? all(low) : x > high ? all(high) : x;
#endif
}

}  // namespace simd
