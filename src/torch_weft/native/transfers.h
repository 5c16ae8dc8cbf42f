// New memory, and copies between the host and the device, which here are the same memory.
#pragma once

#include <ATen/ops/_local_scalar_dense.h>
#include <ATen/ops/_to_copy.h>

#include "direct.h"
#include "trail.h"

namespace weft {

// Each function here returns false, with nothing changed, if the call is for Python.
using Arguments = c10::ArrayRef<c10::IValue>;

inline bool finish(torch::jit::Stack& stack, Arguments arguments, c10::IValue result) {
  torch::jit::drop(stack, arguments.size());
  stack.push_back(std::move(result));
  return true;
}

inline bool is_plain_host_tensor(const at::Tensor& tensor) {
  return tensor.is_cpu() && tensor.layout() == at::kStrided && !tensor.is_nested() &&
         !has_lazy_bits(tensor) && is_known(tensor.scalar_type());
}

// `options` are a dtype, a layout, a device and whether to pin.
inline bool are_plain(Arguments options) {
  return (options[0].isNone() || is_known(options[0].toScalarType())) &&
         (options[1].isNone() || options[1].toLayout() == at::kStrided) &&
         (options[3].isNone() || !options[3].toBool());
}

// `empty` and `empty_strided`. No memory is taken until a kernel needs it.
inline bool allocate(torch::jit::Stack& stack, Arguments arguments, bool has_strides) {
  Arguments options = arguments.slice(has_strides ? 2 : 1);
  if (!are_plain(options) || at::globalContext().deterministicAlgorithms()) return false;
  if (!options[2].isNone() && !is_ours(options[2].toDevice())) return false;
  if (!arguments[0].isIntList() || (has_strides && !arguments[1].isIntList())) return false;
  at::ScalarType dtype = c10::dtype_or_default(options[0].toOptional<at::ScalarType>());
  at::DimVector sizes = arguments[0].toDimVector();
  PlainKernels plain;
  at::Tensor blank;
  try {
    blank = has_strides
                ? at::detail::empty_strided_meta(sizes, arguments[1].toDimVector(), dtype)
                : at::detail::empty_meta(sizes, dtype, options[4].toOptional<at::MemoryFormat>());
  } catch (const c10::Error&) {
    return false;
  }
  if (!blank.is_non_overlapping_and_dense() || blank.storage().nbytes() >> 60) return false;
  if (std::ranges::any_of(blank.strides(), [](int64_t step) { return step < 0; })) return false;
  return finish(stack, arguments, tensor_owning(blank));
}

inline std::atomic<uint64_t> unheard_reads = 0;

inline bool no_error_is_due() {
  py::object issuer = get(python->this_thread, python->names.issuer);
  return python->names.unreported.of(issuer).is_none() && py::len(python->in_flight) == 0;
}

// The host is about to read a tensor. Python ends the sequence, and raises what is due.
inline at::Tensor for_host(const at::Tensor& tensor) {
  Gil gil;
  gil.take();
  note(Kind::kRead);
  at::Tensor memory = on_host(tensor, false, gil);
  if (!memory.defined()) return {};
  if (no_error_is_due() && (!is_trailing || trail.end_unheard())) {
    ++unheard_reads;
    return memory;
  }
  checked(PyObject_CallNoArgs(python->before_read.ptr()));
  return on_host(tensor, false, gil);
}

inline bool read_item(torch::jit::Stack& stack, Arguments arguments) {
  const at::Tensor& tensor = arguments[0].toTensor();
  PlainKernels plain;
  at::Tensor source = tensor.numel() == 1 ? for_host(tensor) : at::Tensor();
  return source.defined() && finish(stack, arguments, at::_local_scalar_dense(source));
}

inline at::Tensor converted(const at::Tensor& source, Arguments arguments) {
  return copying([&] {
    return at::_to_copy(source, arguments[1].toOptional<at::ScalarType>(), {}, {}, {}, false,
                        arguments[6].toOptional<at::MemoryFormat>());
  });
}

// `_to_copy` from the host.
inline bool upload(torch::jit::Stack& stack, Arguments arguments, size_t most_bytes) {
  const at::Tensor& source = arguments[0].toTensor();
  if (!is_plain_host_tensor(source) || source.nbytes() > most_bytes) return false;
  if (!are_plain(arguments.slice(1)) || !is_ours(arguments[3].toDevice())) return false;
  PlainKernels plain;
  return finish(stack, arguments, on_device(converted(source, arguments)));
}

// `_to_copy` to the host.
inline bool download(torch::jit::Stack& stack, Arguments arguments) {
  if (!are_plain(arguments.slice(1)) || !arguments[3].toDevice().is_cpu()) return false;
  PlainKernels plain;
  at::Tensor source = for_host(arguments[0].toTensor());
  return source.defined() && finish(stack, arguments, converted(source, arguments));
}

// `copy_` from the host or to it.
inline bool copy_across(torch::jit::Stack& stack, Arguments arguments) {
  at::Tensor destination = arguments[0].toTensor(), source = arguments[1].toTensor();
  PlainKernels plain;
  if (is_plain_host_tensor(destination)) {
    source = for_host(source);
  } else if (is_plain_host_tensor(source)) {
    Gil gil;
    destination = on_host(destination, true, gil);
  } else {
    return false;
  }
  if (!destination.defined() || !source.defined()) return false;
  copying([&] { return destination.copy_(source); });
  return finish(stack, arguments, arguments[0]);
}

}  // namespace weft
