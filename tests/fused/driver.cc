// Stands in for XLA, so that a sanitiser sees every buffer and every thread of one call.
// Usage: driver LIBRARY SYMBOL THREADS idle|busy. The call comes on stdin, its results go to stdout.
// A busy pool starts no task until the call has returned and its buffers are gone.
#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <mutex>
#include <string>
#include <thread>
#include <vector>

#include "xla/ffi/api/c_api.h"

static int64_t pool_size;
static bool busy;
static std::mutex pool_lock;
static std::vector<std::thread> running;
static std::vector<XLA_FFI_ThreadPool_Schedule_Args> waiting;

static void read_into(void* place, size_t bytes) {
  if (bytes && fread(place, 1, bytes, stdin) != bytes) abort();
}

static int64_t read_integer() {
  int64_t value;
  read_into(&value, sizeof value);
  return value;
}

struct Buffers {
  std::deque<std::vector<int64_t>> shapes;
  std::deque<std::vector<char>> contents;
  std::deque<XLA_FFI_Buffer> buffers;
  std::vector<void*> pointers;

  explicit Buffers(bool given) {
    for (int64_t count = read_integer(); count > 0; --count) {
      auto& shape = shapes.emplace_back(read_integer());
      read_into(shape.data(), shape.size() * sizeof(int64_t));
      auto& bytes = contents.emplace_back(read_integer(), '\xff');  // NaN until it is written
      if (given) read_into(bytes.data(), bytes.size());
      auto& buffer = buffers.emplace_back();
      buffer.data = bytes.data(), buffer.rank = shape.size(), buffer.dims = shape.data();
      pointers.push_back(&buffer);
    }
  }
};

struct Attributes {
  std::deque<std::string> texts;
  std::deque<int64_t> values;
  std::deque<XLA_FFI_ByteSpan> spans;
  std::deque<XLA_FFI_Scalar> scalars;
  std::vector<XLA_FFI_ByteSpan*> names;
  std::vector<void*> pointers;

  Attributes() {
    for (int64_t count = read_integer(); count > 0; --count) {
      auto& text = texts.emplace_back(read_integer(), ' ');
      read_into(text.data(), text.size());
      names.push_back(&spans.emplace_back(XLA_FFI_ByteSpan{text.data(), text.size()}));
      pointers.push_back(&scalars.emplace_back());
      scalars.back().value = &values.emplace_back(read_integer());
    }
  }
};

static XLA_FFI_Api make_api() {
  XLA_FFI_Api api{};
  api.XLA_FFI_Error_Create = [](XLA_FFI_Error_Create_Args* args) -> XLA_FFI_Error* {
    fputs(args->message, stderr);
    exit(1);
  };
  api.XLA_FFI_Stream_Get = [](XLA_FFI_Stream_Get_Args*) -> XLA_FFI_Error* { return nullptr; };
  api.XLA_FFI_ThreadPool_NumThreads = [](XLA_FFI_ThreadPool_NumThreads_Args* args) {
    *args->num_threads = pool_size;
    return static_cast<XLA_FFI_Error*>(nullptr);
  };
  api.XLA_FFI_ThreadPool_Schedule = [](XLA_FFI_ThreadPool_Schedule_Args* args) {
    std::lock_guard<std::mutex> guard(pool_lock);
    if (busy) {
      waiting.push_back(*args);
    } else {
      running.emplace_back(args->task, args->data);
    }
    return static_cast<XLA_FFI_Error*>(nullptr);
  };
  return api;
}

int main(int, char** argv) {
  void* library = dlopen(argv[1], RTLD_NOW);
  if (!library) return fputs(dlerror(), stderr), 1;
  pool_size = atoi(argv[3]), busy = strcmp(argv[4], "busy") == 0;
  const XLA_FFI_Api api = make_api();
  {
    Buffers arguments(true), results(false);
    Attributes attributes;
    XLA_FFI_CallFrame frame{};
    frame.api = &api, frame.stage = XLA_FFI_ExecutionStage_EXECUTE;
    frame.args.size = arguments.pointers.size(), frame.args.args = arguments.pointers.data();
    frame.rets.size = results.pointers.size(), frame.rets.rets = results.pointers.data();
    frame.attrs.size = attributes.names.size(), frame.attrs.names = attributes.names.data();
    frame.attrs.attrs = attributes.pointers.data();
    reinterpret_cast<XLA_FFI_Handler*>(dlsym(library, argv[2]))(&frame);
    for (const auto& bytes : results.contents) {
      if (!bytes.empty()) fwrite(bytes.data(), 1, bytes.size(), stdout);
    }
  }
  for (const auto& late : waiting) late.task(late.data);
  for (auto& thread : running) thread.join();
}
