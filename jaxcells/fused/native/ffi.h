// The little that a kernel needs of XLA's C interface. XLA's own ffi.h takes seconds to compile.
#pragma once

#include <stdint.h>
#include <string.h>

#include "xla/ffi/api/c_api.h"

// Exports `XLA_FFI_Error* function(const ffi::Call&)`, which returns null if all went well.
#define JC_HANDLER(symbol, function)                                                    \
  extern "C" __attribute__((visibility("default"))) XLA_FFI_Error* symbol(              \
      XLA_FFI_CallFrame* frame) noexcept {                                              \
    return ffi::answer_metadata_query(frame) ? nullptr : function(ffi::Call(frame));    \
  }

namespace ffi {

class Buffer {
 public:
  explicit Buffer(const void* buffer) : buffer_(static_cast<const XLA_FFI_Buffer*>(buffer)) {}

  int64_t dim(int axis) const { return buffer_->dims[axis]; }

  int64_t size() const {
    int64_t count = 1;
    for (int axis = 0; axis < buffer_->rank; ++axis) count *= dim(axis);
    return count;
  }

  // Null if there are no elements, which is how an absent array is passed.
  template <class T = float>
  T* data() const {
    return size() ? static_cast<T*>(buffer_->data) : nullptr;
  }

 private:
  const XLA_FFI_Buffer* buffer_;
};

class Call {
 public:
  explicit Call(XLA_FFI_CallFrame* frame) : frame_(frame) {}

  Buffer argument(int index) const { return Buffer(frame_->args.args[index]); }
  Buffer result(int index) const { return Buffer(frame_->rets.rets[index]); }

  // A scalar, or 0 if there is none of this name. T is its exact type: `bool` for a Python bool,
  // and `int64_t` for a `np.int64`.
  template <class T>
  T attribute(const char* name) const {
    const XLA_FFI_Attrs& all = frame_->attrs;
    for (int64_t i = 0; i < all.size; ++i) {
      const XLA_FFI_ByteSpan& key = *all.names[i];
      if (key.len == strlen(name) && memcmp(key.ptr, name, key.len) == 0) {
        return *static_cast<const T*>(static_cast<const XLA_FFI_Scalar*>(all.attrs[i])->value);
      }
    }
    return T{};
  }

  // For the handler to return. The message is copied.
  XLA_FFI_Error* error(const char* message,
                       XLA_FFI_Error_Code code = XLA_FFI_Error_Code_INTERNAL) const {
    XLA_FFI_Error_Create_Args args{XLA_FFI_Error_Create_Args_STRUCT_SIZE, nullptr, message, code};
    return frame_->api->XLA_FFI_Error_Create(&args);
  }

  // On a GPU. Sets `*stream`, or returns an error.
  template <class Stream>
  XLA_FFI_Error* get_stream(Stream* stream) const {
    XLA_FFI_Stream_Get_Args args{XLA_FFI_Stream_Get_Args_STRUCT_SIZE, nullptr, frame_->ctx,
                                 nullptr};
    XLA_FFI_Error* failure = frame_->api->XLA_FFI_Stream_Get(&args);
    *stream = static_cast<Stream>(args.stream);
    return failure;
  }

  // On a CPU. The size of XLA's thread pool, or 0 if there is none.
  int64_t pool_size() const {
    int64_t count = 0;
    XLA_FFI_ThreadPool_NumThreads_Args args{XLA_FFI_ThreadPool_NumThreads_Args_STRUCT_SIZE, nullptr,
                                            frame_->ctx, &count};
    return succeeded(frame_->api->XLA_FFI_ThreadPool_NumThreads(&args)) ? count : 0;
  }

  // Whether the pool took the task, which may then run after the call has returned.
  bool schedule(XLA_FFI_Task* task, void* data) const {
    XLA_FFI_ThreadPool_Schedule_Args args{XLA_FFI_ThreadPool_Schedule_Args_STRUCT_SIZE, nullptr,
                                          frame_->ctx, task, data};
    return succeeded(frame_->api->XLA_FFI_ThreadPool_Schedule(&args));
  }

 private:
  bool succeeded(XLA_FFI_Error* failure) const {
    if (!failure) return true;
    XLA_FFI_Error_Destroy_Args args{XLA_FFI_Error_Destroy_Args_STRUCT_SIZE, nullptr, failure};
    frame_->api->XLA_FFI_Error_Destroy(&args);
    return false;
  }

  XLA_FFI_CallFrame* frame_;
};

// XLA calls a handler without buffers to ask which version of the interface it was built for.
inline bool answer_metadata_query(XLA_FFI_CallFrame* frame) {
  auto* extension = frame->extension_start;
  if (!extension || extension->type != XLA_FFI_Extension_Metadata) return false;
  XLA_FFI_Metadata* metadata = reinterpret_cast<XLA_FFI_Metadata_Extension*>(extension)->metadata;
  metadata->api_version = {XLA_FFI_Api_Version_STRUCT_SIZE, nullptr, XLA_FFI_API_MAJOR,
                           XLA_FFI_API_MINOR};
  metadata->traits = 0;
  metadata->state_type_id = XLA_FFI_TypeId{0};
  return true;
}

}  // namespace ffi
