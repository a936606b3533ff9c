// The CUDA library for XLA's CPU runtime, which has no stream to give and so is lent one.
#include "cuda.cu"

static XLA_FFI_Error* with_stream(XLA_FFI_Handler* handler, XLA_FFI_CallFrame* frame) {
  XLA_FFI_Api api = *frame->api;
  api.XLA_FFI_Stream_Get = [](XLA_FFI_Stream_Get_Args* args) -> XLA_FFI_Error* {
    args->stream = emulation::stream;
    return nullptr;
  };
  XLA_FFI_CallFrame changed = *frame;
  changed.api = &api;
  return handler(&changed);
}

extern "C" XLA_FFI_Error* emulated_forward(XLA_FFI_CallFrame* frame) {
  return with_stream(forward, frame);
}

extern "C" XLA_FFI_Error* emulated_backward(XLA_FFI_CallFrame* frame) {
  return with_stream(backward, frame);
}
