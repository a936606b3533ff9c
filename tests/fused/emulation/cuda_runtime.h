// As much of CUDA as the kernels use, on CPU threads. Blocks take turns.
#pragma once

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include <mutex>
#include <thread>
#include <vector>

#define __device__
#define __global__
#define __shared__
#define __forceinline__ inline
#define __launch_bounds__(...)

struct alignas(16) float4 {
  float x, y, z, w;
};

struct dim3 {
  explicit dim3(unsigned x = 0) : x(x) {}
  unsigned x;
};

using cudaStream_t = struct Stream*;
enum cudaError_t { cudaSuccess, cudaErrorInvalidValue };
enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize };

// It has exactly the size that a launch asks for, so AddressSanitizer sees an overrun.
float4 shared_memory[JC_SHARED_BYTES / sizeof(float4)];
static thread_local dim3 threadIdx, blockIdx;

namespace emulation {

static struct {} the_stream;
static const cudaStream_t stream = reinterpret_cast<cudaStream_t>(&the_stream);
static std::mutex device;
static pthread_barrier_t barrier;
static thread_local size_t shared_limit = 48 << 10;

}  // namespace emulation

static void __syncthreads() { pthread_barrier_wait(&emulation::barrier); }

static const char* cudaGetErrorString(cudaError_t) { return "invalid argument"; }

template <class Job>
cudaError_t cudaFuncSetAttribute(void (*)(Job), cudaFuncAttribute, int bytes) {
  const char* limit = getenv("EMULATED_SHARED_BYTES");
  if (limit && bytes > atoi(limit)) return cudaErrorInvalidValue;
  emulation::shared_limit = bytes;
  return cudaSuccess;
}

template <class Job>
cudaError_t cudaLaunchKernel(void (*kernel)(Job), dim3 blocks, dim3 threads, void** arguments,
                             size_t bytes, cudaStream_t stream) {
  if (!blocks.x || threads.x > 1024 || stream != emulation::stream ||
      bytes != sizeof shared_memory || bytes > emulation::shared_limit) {
    return cudaErrorInvalidValue;
  }
  const std::lock_guard<std::mutex> lock(emulation::device);
  pthread_barrier_init(&emulation::barrier, nullptr, threads.x);
  const auto run = [&](unsigned thread) {
    threadIdx.x = thread;
    for (blockIdx.x = 0; blockIdx.x < blocks.x; ++blockIdx.x) {
      if (thread == 0) memset(shared_memory, 0xff, bytes);  // What is read unwritten is NaN.
      __syncthreads();
      kernel(*static_cast<Job*>(arguments[0]));
      __syncthreads();
    }
  };
  std::vector<std::thread> running;
  for (unsigned thread = 0; thread < threads.x; ++thread) running.emplace_back(run, thread);
  for (std::thread& each : running) each.join();
  pthread_barrier_destroy(&emulation::barrier);
  return cudaSuccess;
}
