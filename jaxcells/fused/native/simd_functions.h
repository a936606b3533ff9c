// The functions of scalar.h for a vector, to a few ulp. As in XLA, subnormal numbers count as 0.
#pragma once

#include "simd.h"
// After simd.h, which defines JC_INLINE.
#include "scalar.h"

namespace jc {

using simd::all;
using simd::Bits;
using simd::Floats;
using simd::Ints;

// Lane by lane, unless there is an overload below.
#define JC_DEFINE(name, function)                                \
  template <class V>                                             \
  __attribute__((noinline)) V name(V x) {                        \
    for (int i = 0; i < simd::LANES; ++i) x[i] = function(x[i]); \
    return x;                                                    \
  }
JC_LIBRARY_FUNCTIONS_1(JC_DEFINE)
#undef JC_DEFINE

#define JC_DEFINE(name, function)                                      \
  template <class V>                                                   \
  __attribute__((noinline)) V name(V x, V y) {                         \
    for (int i = 0; i < simd::LANES; ++i) x[i] = function(x[i], y[i]); \
    return x;                                                          \
  }
JC_LIBRARY_FUNCTIONS_2(JC_DEFINE)
#undef JC_DEFINE

constexpr uint32_t SIGN_BIT = 0x80000000u;
// The first part of log 2 is so short that its product with an exponent is exact.
constexpr float LOG2_HIGH = 0.693359375f, LOG2_LOW = -2.12194440e-4f;

JC_INLINE Floats abs(Floats x) { return (Floats)((Bits)x & ~SIGN_BIT); }
JC_INLINE Floats sqrt(Floats x) { return simd::square_root(x); }
JC_INLINE Floats rsqrt(Floats x) { return 1 / sqrt(x); }

JC_INLINE Floats with_sign_of(Floats x, Floats value) {
  return (Floats)((Bits)abs(value) | ((Bits)x & SIGN_BIT));
}

JC_INLINE Floats round_even(Floats x) {
  return abs(x) < 0x1p23f ? with_sign_of(x, (abs(x) + 0x1p23f) - 0x1p23f) : x;
}

JC_INLINE Floats floor(Floats x) {
  const Floats nearest = round_even(x);
  return nearest > x ? nearest - 1 : nearest;
}

JC_INLINE Floats ceil(Floats x) { return -floor(-x); }

// 2^power, for a power from -126 to 127. 128 gives infinity.
JC_INLINE Floats two_to(Ints power) { return (Floats)(((Bits)power + 127) << 23); }

// x 2^power, for twice that range.
JC_INLINE Floats scale(Floats x, Ints power) {
  return x * two_to(power >> 1) * two_to(power - (power >> 1));
}

// e^x is 2^power (1 + excess).
struct Exponential {
  Ints power;
  Floats excess;
};

// For |x| < 170. The polynomial is that of Cephes.
JC_INLINE Exponential exponential(Floats x) {
  // Adding this rounds a small number to an integer, which the low bits of the sum then hold.
  constexpr float ROUNDER = 0x1.8p23f;
  const Floats shifted = x * 1.44269504f + ROUNDER, power = shifted - ROUNDER;
  const Floats r = (x - power * LOG2_HIGH) - power * LOG2_LOW, square = r * r;
  const Floats high = 1.9875691500e-4f * r + 1.3981999507e-3f;
  const Floats middle = 8.3334519073e-3f * r + 4.1665795894e-2f;
  const Floats low = 1.6666665459e-1f * r + 5.0000001201e-1f;
  return {(Ints)((Bits)shifted - (Bits)all(ROUNDER)),
          ((high * square + middle) * square + low) * square + r};
}

JC_INLINE Floats exp(Floats x) {
  const auto [power, excess] = exponential(simd::clamp(x, -104, 89));
  return scale(1 + excess, power);
}

JC_INLINE Floats expm1(Floats x) {
  const auto [power, excess] = exponential(simd::clamp(x, -20, 89));
  return with_sign_of(x, scale(excess + (1 - scale(all(1), -power)), power));
}

JC_INLINE Floats logistic(Floats x) {
  const auto [power, excess] = exponential(simd::clamp(-x, -20, 89));
  return 1 / ((1 + excess) * two_to(power) + 1);
}

JC_INLINE Floats tanh(Floats x) {
  const auto [power, excess] = exponential(simd::clamp(2 * abs(x), 0, 20));
  const Floats factor = two_to(power), less_one = factor * excess + (factor - 1);
  return with_sign_of(x, less_one / (less_one + 2));
}

// x is 2^power (1 + f) with 1 + f near 1, and log(1 + f) is 2 atanh(s) for s = f / (2 + f).
JC_INLINE Floats log(Floats x) {
  const Bits root_of_half = (Bits)all(0.70710678f), shifted = (Bits)x - root_of_half;
  const Floats power = __builtin_convertvector((Ints)shifted >> 23, Floats);
  const Floats f = (Floats)((shifted & 0x7fffffu) + root_of_half) - 1;
  const Floats s = f / (2 + f), z = s * s;
  const Floats series = z * (2.f / 3 + z * (2.f / 5 + z * (2.f / 7 + z * (2.f / 9))));
  const Floats value = power * LOG2_HIGH + (f - s * (f - series) + power * LOG2_LOW);
  return x > 0 ? (x < INFINITY ? value : x) : x == 0 ? all(-INFINITY) : all(NAN);
}

JC_INLINE Floats log1p(Floats x) {
  const Floats sum = 1 + x, lost = (x - (sum - 1)) / sum;
  return sum == 1 ? x : log(sum) + (lost == lost ? lost : Floats{});
}

}  // namespace jc
