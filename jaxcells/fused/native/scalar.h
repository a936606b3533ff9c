// The functions that a generated cell.h calls, for one float. Their meaning is that of jax.lax.
// A comparison gives 0 or 1. The including file defines JC_INLINE.
#pragma once

#include <math.h>
#include <stdint.h>
#include <string.h>

// The functions that the C library has, as (our name, its name).
#define JC_LIBRARY_FUNCTIONS_1(F)                                                                  \
  F(abs, fabsf) F(acos, acosf) F(acosh, acoshf) F(asin, asinf) F(asinh, asinhf) F(atan, atanf)     \
  F(atanh, atanhf) F(cbrt, cbrtf) F(ceil, ceilf) F(cos, cosf) F(cosh, coshf) F(erf, erff)          \
  F(erfc, erfcf) F(exp, expf) F(exp2, exp2f) F(expm1, expm1f) F(floor, floorf) F(log, logf)        \
  F(log1p, log1pf) F(round_away, roundf) F(round_even, rintf) F(sin, sinf) F(sinh, sinhf)          \
  F(sqrt, sqrtf) F(tan, tanf) F(tanh, tanhf)
#define JC_LIBRARY_FUNCTIONS_2(F) F(atan2, atan2f) F(pow, powf) F(rem, fmodf)

namespace jc {

#define JC_DEFINE(name, function) \
  JC_INLINE float name(float x) { return function(x); }
JC_LIBRARY_FUNCTIONS_1(JC_DEFINE)
#undef JC_DEFINE

#define JC_DEFINE(name, function) \
  JC_INLINE float name(float x, float y) { return function(x, y); }
JC_LIBRARY_FUNCTIONS_2(JC_DEFINE)
#undef JC_DEFINE

template <class V>
JC_INLINE V number(uint32_t bits) {
  float value;
  memcpy(&value, &bits, sizeof value);
  return value - V{};  // In every lane, and with the sign of a zero.
}

// These serve a vector of floats too.
template <class V> JC_INLINE V add(V x, V y) { return x + y; }
template <class V> JC_INLINE V sub(V x, V y) { return x - y; }
template <class V> JC_INLINE V mul(V x, V y) { return x * y; }
template <class V> JC_INLINE V div(V x, V y) { return x / y; }
template <class V> JC_INLINE V neg(V x) { return -x; }
template <class V> JC_INLINE V eq(V x, V y) { return x == y ? V{} + 1 : V{}; }
template <class V> JC_INLINE V ne(V x, V y) { return x != y ? V{} + 1 : V{}; }
template <class V> JC_INLINE V lt(V x, V y) { return x < y ? V{} + 1 : V{}; }
template <class V> JC_INLINE V le(V x, V y) { return x <= y ? V{} + 1 : V{}; }
template <class V> JC_INLINE V select(V flag, V no, V yes) { return flag != 0 ? yes : no; }
template <class V> JC_INLINE V max(V x, V y) { return x != x ? x : x > y ? x : y; }
template <class V> JC_INLINE V min(V x, V y) { return x != x ? x : x < y ? x : y; }
template <class V> JC_INLINE V sign(V x) { return x > 0 ? V{} + 1 : x < 0 ? V{} - 1 : x; }
template <class V> JC_INLINE V is_finite(V x) { return eq(x - x, V{}); }

JC_INLINE float rsqrt(float x) { return 1 / sqrtf(x); }
JC_INLINE float logistic(float x) { return 1 / (1 + expf(-x)); }

}  // namespace jc
