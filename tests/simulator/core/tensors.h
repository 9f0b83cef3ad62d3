// The operations that make, resize, view and copy tensors on the device.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include "memory.h"
#include "state.h"

namespace simulator {

using at::Tensor;
using c10::IValue;
using torch::jit::Stack;

inline Tensor empty_on_device(c10::IntArrayRef sizes, c10::IntArrayRef strides, c10::ScalarType dtype) {
  return at::detail::empty_strided_generic(sizes, strides, &device_allocator, c10::DispatchKeySet(dispatch_key), dtype);
}

// Returns a CPU tensor over the same bytes. It does not keep them alive.
inline Tensor host_view(const Tensor& tensor) {
  if (tensor.is_cpu()) {
    return tensor;
  }
  c10::DataPtr bytes(const_cast<void*>(tensor.storage().data()), c10::kCPU);
  c10::Storage storage(c10::Storage::use_byte_size_t{}, tensor.storage().nbytes(), std::move(bytes),
                       c10::GetAllocator(c10::kCPU), /*resizable=*/true);
  Tensor view = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(c10::DispatchKey::CPU), tensor.dtype());
  view.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  return view;
}

inline Tensor copy_to_device(const Tensor& tensor) {
  if (!tensor.defined() || !tensor.is_cpu()) {
    return tensor;
  }
  Tensor dense = tensor.is_non_overlapping_and_dense() ? tensor : tensor.contiguous();
  Tensor result = empty_on_device(dense.sizes(), dense.strides(), dense.scalar_type());
  if (dense.numel() > 0) {
    std::memcpy(result.mutable_data_ptr(), dense.const_data_ptr(), dense.nbytes());
  }
  return result;
}

// Gives a tensor another shape, and grows its storage if need be. Without strides it becomes contiguous.
inline void set_layout(const Tensor& tensor, c10::IntArrayRef sizes, c10::IntArrayRef strides, int64_t offset) {
  c10::TensorImpl* impl = tensor.unsafeGetTensorImpl();
  if (strides.size() == sizes.size()) {
    impl->set_sizes_and_strides(sizes, strides, offset);
  } else {
    impl->set_sizes_contiguous(sizes);
    impl->set_storage_offset(offset);
  }
  if (tensor.numel() == 0) {
    return;
  }
  const size_t needed = at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize(), offset);
  if (needed > tensor.storage().nbytes()) {
    resize_storage(tensor.storage().unsafeGetStorageImpl(), needed);
  }
}

inline c10::ScalarType dtype_or_default(const IValue& dtype) {
  return dtype.isNone() ? c10::get_default_dtype_as_scalartype() : dtype.toScalarType();
}

inline void require_current_device(const IValue& device) {
  if (device.isNone() || !device.toDevice().has_index()) {
    return;
  }
  TORCH_CHECK(device.toDevice() == current_device(), "A tensor is made on ", device.toDevice(),
              ", but this process's simulated device is ", current_device(), ".");
}

inline void set_storage(const Tensor& self, const Stack& arguments) {
  c10::TensorImpl* impl = self.unsafeGetTensorImpl();
  if (arguments[1].isTensor()) {
    const Tensor& source = arguments[1].toTensor();
    impl->set_storage_keep_dtype(source.storage());
    set_layout(self, source.sizes().vec(), source.strides().vec(), source.storage_offset());
    return;
  }
  c10::Storage storage = arguments[1].toStorage();
  impl->set_storage_keep_dtype(storage);
  if (arguments.size() > 2) {
    set_layout(self, arguments[3].toIntVector(), arguments[4].toIntVector(), arguments[2].toInt());
  } else {
    set_layout(self, {static_cast<int64_t>(storage.nbytes() / self.itemsize())}, {}, 0);
  }
}

inline void copy(const Tensor& target, const Tensor& source, bool non_blocking) {
  if (target.is_meta()) {
    return;
  }
  TORCH_CHECK_NOT_IMPLEMENTED(!source.is_meta(), "Cannot copy out of meta tensor; no data!");
  if (target.numel() == 0) {
    return;
  }
  std::string name = target.dtype() == source.dtype() ? "copy_" : "cast";
  if (target.is_cpu()) {
    name = "copy to host";
    if (!non_blocking || !is_pinned(target.const_data_ptr())) {
      wait_for_device(name);
    }
  } else if (source.is_cpu()) {
    name = "copy to device";
    if (!non_blocking) {
      wait_for_device("blocking copy to device");
    }
  }
  count_launch(name, c10::toString(target.scalar_type()));
  c10::impl::ExcludeDispatchKeyGuard below_autograd(c10::autograd_dispatch_keyset_with_ADInplaceOrView);
  host_view(target).copy_(host_view(source));
}

inline void run_storage_operation(const c10::OperatorHandle& operation, Stack* stack) {
  const std::string& name = operation.schema().name();
  const Stack arguments = torch::jit::pop(*stack, operation.schema().arguments().size());
  if (name == "aten::empty") {
    require_current_device(arguments[3]);
    Tensor result = at::detail::empty_generic(arguments[0].toIntVector(), &device_allocator,
                                              c10::DispatchKeySet(dispatch_key), dtype_or_default(arguments[1]),
                                              arguments[5].toOptional<c10::MemoryFormat>());
    stack->emplace_back(result);
    return;
  }
  if (name == "aten::empty_strided") {
    require_current_device(arguments[4]);
    const c10::ScalarType dtype = dtype_or_default(arguments[2]);
    stack->emplace_back(empty_on_device(arguments[0].toIntVector(), arguments[1].toIntVector(), dtype));
    return;
  }
  if (name == "aten::record_stream") {
    return;
  }
  const Tensor& self = arguments[0].toTensor();
  if (name == "aten::resize_") {
    const std::vector<int64_t> sizes = arguments[1].toIntVector();
    if (self.sizes() != c10::IntArrayRef(sizes)) {
      set_layout(self, sizes, {}, self.storage_offset());
    }
  } else if (name == "aten::set_") {
    set_storage(self, arguments);
  } else {
    copy(self, arguments[1].toTensor(), arguments[2].toBool());
  }
  stack->emplace_back(self);
}

// The CPU kernel of a view reads no data, and so serves any device.
inline void run_view_operation(const c10::OperatorHandle& operation, Stack* stack) {
  operation.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
}

}  // namespace simulator
