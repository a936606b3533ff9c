// The library for CUDA: XLA's handlers, which launch the loops. cuda.py defines the JC_ sizes.
#include <cuda_runtime.h>
#include <stdio.h>

#define JC_INLINE __device__ __forceinline__

#include "ffi.h"
#include "scalar.h"

#include "cell.h"
#include "cuda_loops.h"

namespace {

// Reads the arguments that both calls begin with, and runs `loop` on a block for each sample.
template <class Job>
XLA_FFI_Error* launch(const ffi::Call& call, void (*loop)(Job), Job job) {
  const ffi::Buffer flags = call.argument(2);
  job.weights = call.argument(0).data<float4>();
  job.units = call.argument(1).data();
  job.flags = flags.data<int32_t>();
  job.steps = flags.dim(1);
  job.reverse = call.attribute<bool>("reverse");
  if (flags.dim(0) > INT32_MAX) return call.error("fused=True: expected fewer than 2^31 samples.");

  cudaStream_t stream;
  if (XLA_FFI_Error* failure = call.get_stream(&stream)) return failure;
  // The attribute belongs to the current device, which may be another at each call.
  cudaError_t status =
      cudaFuncSetAttribute(loop, cudaFuncAttributeMaxDynamicSharedMemorySize, SHARED_BYTES);
  if (status == cudaSuccess) {
    void* arguments[] = {&job};
    const dim3 blocks(static_cast<unsigned>(flags.dim(0)));
    status = cudaLaunchKernel(loop, blocks, dim3(THREADS), arguments, SHARED_BYTES, stream);
  }
  if (status == cudaSuccess) return nullptr;
  char message[300];
  snprintf(message, sizeof message,
           "fused=True: cannot launch %d threads with %d bytes of shared memory: %s", THREADS,
           SHARED_BYTES, cudaGetErrorString(status));
  return call.error(message);
}

XLA_FFI_Error* run_forward(const ffi::Call& call) {
  Forward job{};
  job.from_x = call.argument(3).data();
  job.state = call.argument(4).data();
  job.initial = call.argument(5).data();
  job.ys = call.result(0).data();
  job.last = call.result(1).data();
  job.states = call.result(2).data();
  job.drives = call.result(3).data();
  return launch(call, forward_loop, job);
}

XLA_FFI_Error* run_backward(const ffi::Call& call) {
  Backward job{};
  job.states = call.argument(3).data();
  job.drives = call.argument(4).data();
  job.d_ys = call.argument(5).data();
  job.d_last = call.argument(6).data();
  job.d_drives = call.result(0).data();
  job.d_state = call.result(1).data();
  job.d_initial = call.result(2).data();
  job.d_units = call.result(3).data();
  return launch(call, backward_loop, job);
}

}  // namespace

JC_HANDLER(forward, run_forward)
JC_HANDLER(backward, run_backward)
