// The library for a CPU.
#include "cpu_backward.h"
#include "cpu_forward.h"

template <class Pass>
static XLA_FFI_Error* run(const ffi::Call& call) {
  threads::Pool pool(call);
  Pass(call).run(pool);
  return pool.status();
}

JC_HANDLER(forward, run<cpu::Forward>)
JC_HANDLER(backward, run<cpu::Backward>)
