// Runs an operation for the device: it checks the arguments as a GPU would, counts, and calls the CPU kernel.
#pragma once

#include <algorithm>
#include <set>

#include "runtime.h"
#include "tensors.h"

namespace simulator {

inline const std::set<std::string> kIndexing = {"index", "index_put_", "_index_put_impl_", "_unsafe_index"};
// Besides pointwise operations, these take a CPU tensor without dimensions as if it were a number.
inline const std::set<std::string> kTakeHostScalars = {
    "fill_", "masked_fill_", "index_fill_", "where", "mul_", "add_", "sub_", "div_",
    "eq",    "ne",           "lt",          "le",    "gt",   "ge",   "floor_divide"};
// The host needs a value from the device to return these, or to size their results.
inline const std::set<std::string> kWaiting = {
    "_local_scalar_dense", "nonzero",  "masked_select", "_unique", "_unique2", "unique_dim",
    "unique_consecutive",  "bincount", "equal"};
// A card accumulates these in fp32 and rounds once. Most CPUs do the same in half precision, but 20 times as slowly.
inline const std::set<std::string> kProducts = {"mm", "addmm", "addmm_", "bmm", "baddbmm"};

// Lends the device's random state to the CPU's default generator, which the CPU kernels draw from.
struct DeviceRandomState {
  DeviceRandomState() { exchange(); }
  ~DeviceRandomState() { exchange(); }

  static void exchange() {
    at::Generator cpu = at::detail::getDefaultCPUGenerator();
    const Tensor state = cpu.get_state();
    cpu.set_state(default_generator->get_state());
    default_generator->set_state(state);
  }
};

class Call {
 public:
  Call(const c10::OperatorHandle& operation, Stack* stack)
      : operation_(operation),
        schema_(operation.schema()),
        name_(schema_.name().substr(schema_.name().find("::") + 2)),
        given_(torch::jit::pop(*stack, schema_.arguments().size())) {}

  void run(Stack* stack) {
    Stack host;
    for (size_t index = 0; index < given_.size(); index++) {
      host.push_back(value_on_host(given_[index], schema_.arguments()[index]));
    }
    count();
    if (kProducts.count(name_)) {
      multiply_in_fp32(&host);
    } else if (name_.ends_with("softmax") || name_.ends_with("softmax_backward_data")) {
      softmax_across_dtypes(&host);
    } else {
      call_cpu_kernel(&host);
    }
    keep_resized_outputs();
    for (size_t index = 0; index < host.size(); index++) {
      stack->push_back(result_on_device(host[index], schema_.returns()[index]));
    }
  }

 private:
  static bool is_written(const c10::Argument& argument) {
    return argument.alias_info() != nullptr && argument.alias_info()->isWrite();
  }

  bool takes_host_scalars() const {
    return operation_.hasTag(at::Tag::pointwise) || kIndexing.count(name_) || kTakeHostScalars.count(name_) ||
           name_.starts_with("_foreach_") || name_.starts_with("_fused_");
  }

  Tensor tensor_on_host(const Tensor& tensor, const c10::Argument& argument) {
    if (!tensor.defined()) {
      return tensor;
    }
    const bool is_index = argument.name() == "indices" && kIndexing.count(name_);
    if (tensor.is_cpu() && is_index && !given_[0].toTensor().is_cpu()) {
      if (tensor.dim() > 0) {
        wait_for_device("index on the host");
      }
      return tensor;
    }
    if (tensor.is_cpu()) {
      TORCH_CHECK(tensor.dim() == 0 && takes_host_scalars() && !is_written(argument),
                  "Expected all tensors to be on the same device, but found at least two devices, ", current_device(),
                  " and cpu! (argument ", argument.name(), " of ", schema_.name(), ")");
      return tensor;
    }
    if (is_index && (tensor.scalar_type() == at::kBool || tensor.scalar_type() == at::kByte)) {
      has_mask_ = true;
    }
    if (dtype_.empty()) {
      dtype_ = c10::toString(tensor.scalar_type());
    }
    Tensor view = host_view(tensor);
    if (is_written(argument)) {
      written_.emplace_back(tensor, view);
    }
    return view;
  }

  IValue value_on_host(const IValue& value, const c10::Argument& argument) {
    if (value.isTensor()) {
      return tensor_on_host(value.toTensor(), argument);
    }
    if (value.isTensorList()) {
      c10::List<Tensor> tensors;
      for (const Tensor& tensor : value.toTensorVector()) {
        tensors.push_back(tensor_on_host(tensor, argument));
      }
      return tensors;
    }
    if (value.isOptionalTensorList()) {
      c10::List<std::optional<Tensor>> tensors;
      for (std::optional<Tensor> tensor : value.toOptionalTensorVector()) {
        if (tensor.has_value()) {
          tensor = tensor_on_host(*tensor, argument);
        }
        tensors.push_back(tensor);
      }
      return tensors;
    }
    if (value.isDevice()) {
      return c10::Device(c10::kCPU);
    }
    if (value.isGenerator()) {
      has_generator_ = true;
      return host_generator(value.toGenerator());
    }
    return value;
  }

  void count() const {
    const bool lacks_output_size = name_ == "repeat_interleave" && given_.back().isNone();
    if (has_mask_) {
      wait_for_device("boolean index");
    } else if (kWaiting.count(name_) || lacks_output_size) {
      wait_for_device(name_);
    }
    if (name_ != "_local_scalar_dense") {
      count_launch(name_, dtype_);
    }
  }

  void call_cpu_kernel(Stack* host) const {
    c10::impl::ExcludeDispatchKeyGuard plain(c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                             c10::autocast_dispatch_keyset);
    std::optional<DeviceRandomState> random_state;
    if (operation_.hasTag(at::Tag::nondeterministic_seeded) && !has_generator_) {
      random_state.emplace();
    }
    operation_.callBoxed(host);
  }

  // Operands of different dtypes are left as they are, so that the kernel refuses them.
  void multiply_in_fp32(Stack* host) const {
    const at::ScalarType dtype = host->front().toTensor().scalar_type();
    const auto has_other_dtype = [&](const IValue& value) {
      return value.isTensor() && value.toTensor().scalar_type() != dtype;
    };
    if (!at::isReducedFloatingType(dtype) || std::ranges::any_of(*host, has_other_dtype)) {
      return call_cpu_kernel(host);
    }
    c10::impl::ExcludeDispatchKeyGuard plain(c10::autograd_dispatch_keyset_with_ADInplaceOrView);
    for (IValue& value : *host) {
      if (value.isTensor()) {
        value = value.toTensor().to(at::kFloat);
      }
    }
    call_cpu_kernel(host);
    const Tensor product = host->front().toTensor();
    if (written_.empty()) {
      host->front() = product.to(dtype);
    } else {
      written_.front().second.resize_(product.sizes()).copy_(product);
    }
  }

  // A card's softmax can read fp16 and write fp32, and its backward pass the reverse. The CPU's cannot.
  void softmax_across_dtypes(Stack* host) const {
    c10::impl::ExcludeDispatchKeyGuard plain(c10::autograd_dispatch_keyset_with_ADInplaceOrView);
    IValue& last = host->back();
    const std::string& option = schema_.arguments().back().name();
    const Tensor first = host->front().toTensor();
    const bool narrows = option == "input_dtype" && last.toScalarType() == at::kHalf && first.dtype() == at::kFloat;
    if (option == "half_to_float" && last.toBool()) {
      host->front() = first.to(at::kFloat);
      last = false;
    } else if (narrows) {
      last = at::kFloat;
    }
    call_cpu_kernel(host);
    if (narrows) {
      host->front() = host->front().toTensor().to(at::kHalf);
    }
  }

  // A kernel that resizes an `out` argument has resized only the view, and may have moved it to new memory.
  void keep_resized_outputs() const {
    for (const auto& [tensor, view] : written_) {
      if (tensor.sizes() == view.sizes() && tensor.storage().data() == view.storage().data()) {
        continue;
      }
      set_layout(tensor, view.sizes(), view.strides(), tensor.storage_offset());
      if (tensor.numel() > 0) {
        std::memmove(tensor.mutable_data_ptr(), view.const_data_ptr(), view.nbytes());
      }
    }
  }

  IValue result_on_device(const IValue& result, const c10::Argument& declared) const {
    if (is_written(declared)) {
      for (size_t index = 0; index < given_.size(); index++) {
        const c10::AliasInfo* alias = schema_.arguments()[index].alias_info();
        if (alias != nullptr && *alias == *declared.alias_info()) {
          return given_[index];
        }
      }
    }
    if (result.isTensor()) {
      return copy_to_device(result.toTensor());
    }
    if (result.isTensorList()) {
      c10::List<Tensor> tensors;
      for (const Tensor& tensor : result.toTensorVector()) {
        tensors.push_back(copy_to_device(tensor));
      }
      return tensors;
    }
    return result;
  }

  const c10::OperatorHandle& operation_;
  const c10::FunctionSchema& schema_;
  const std::string name_;
  const Stack given_;
  // The dtype of the first argument that is on the device.
  std::string dtype_;
  // Each argument that the operation writes to, and its view on the host.
  std::vector<std::pair<Tensor, Tensor>> written_;
  bool has_mask_ = false;
  bool has_generator_ = false;
};

inline void run_compute_operation(const c10::OperatorHandle& operation, Stack* stack) {
  Call(operation, stack).run(stack);
}

// For an operation without a kernel, torch-npu copies the arguments to the host, and the results back.
inline void run_host_operation(const c10::OperatorHandle& operation, Stack* stack) {
  wait_for_device("no kernel for " + c10::toString(operation.operator_name()));
  Call(operation, stack).run(stack);
}

}  // namespace simulator
