// Independent multiply-adds on registers. Here cell.h includes only the kernels' simd.h.
#include "cell.h"

// Returns the floating-point operations of one round.
extern "C" __attribute__((visibility("default"))) int multiply_adds(int rounds) {
  constexpr int CHAINS = simd::REGISTERS == 32 ? 16 : 12;
  volatile float unknown = 0.5f;
  const simd::Floats factor = simd::all(unknown);
  simd::Floats chains[CHAINS];
  JC_UNROLL for (int i = 0; i < CHAINS; ++i) chains[i] = simd::all(unknown);
  for (int round = 0; round < rounds; ++round) {
    JC_UNROLL for (int i = 0; i < CHAINS; ++i) chains[i] = chains[i] * factor + factor;
  }
  JC_UNROLL for (int i = 0; i < CHAINS; ++i) {
    volatile simd::Floats used = chains[i];
    (void)used;
  }
  return 2 * CHAINS * simd::LANES;
}
