// The simulator's C interface, which `native.py` calls. Tensors have the device type CUDA or PrivateUse1, hold real
// values in host memory, and are computed by torch's CPU kernels.
#define TORCH_ASSERT_ONLY_METHOD_OPERATORS

#include <ATen/native/transformers/attention.h>
#include <torch/library.h>

#include "compute.h"
#include "memory.h"
#include "runtime.h"
#include "state.h"
#include "tensors.h"

using namespace simulator;

namespace {

struct IgnoredWarnings : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

template <c10::BoxedKernel::BoxedKernelFunction* kernel>
void register_kernel(const char* name) {
  static auto* library = new torch::Library(torch::Library::IMPL, "aten", dispatch_key, __FILE__, __LINE__);
  // torch warns that the kernels of a CUDA build are overridden.
  IgnoredWarnings ignored;
  c10::WarningUtils::WarningHandlerGuard guard(&ignored);
  library->impl(name, torch::CppFunction::makeFromBoxedFunction<kernel>());
}

// With this, which torch-npu has too, a parameter stays the same object as it moves, and so tied weights stay tied.
bool has_compatible_shallow_copy_type(const Tensor& self, const Tensor& from) {
  auto is_dense = [](const Tensor& tensor) {
    return tensor.layout() == c10::kStrided && (tensor.is_cpu() || tensor.is_privateuseone());
  };
  const bool changes_device = is_dense(self) && is_dense(from) && self.is_cpu() != from.is_cpu();
  return changes_device || self.unsafeGetTensorImpl()->has_compatible_shallow_copy_type(from.key_set());
}

}  // namespace

extern "C" {

// torch asks for the CUDA hooks only once, while it is imported, so this must come first.
void create_cuda() {
  device_type = c10::kCUDA;
  dispatch_key = c10::DispatchKey::CUDA;
  auto make_hooks = [](at::CUDAHooksArgs) { return std::make_unique<CudaHooks>(); };
  at::CUDAHooksRegistry()->Register("CUDAHooks", make_hooks, c10::REGISTRY_PREFERRED);
  // A CUDA build would ask the driver which fused kernel serves `scaled_dot_product_attention`.
  at::native::_fused_sdp_choice_stub.set_cuda_dispatch_ptr(nullptr);
}

void create_npu() {
  device_type = c10::kPrivateUse1;
  dispatch_key = c10::DispatchKey::PrivateUse1;
  at::RegisterPrivateUse1HooksInterface(new Hooks<at::PrivateUse1HooksInterface>());
  static auto* library = new torch::Library(torch::Library::IMPL, "aten", std::nullopt, __FILE__, __LINE__);
  IgnoredWarnings ignored;
  c10::WarningUtils::WarningHandlerGuard guard(&ignored);
  library->impl("_has_compatible_shallow_copy_type", &has_compatible_shallow_copy_type);
}

void register_runtime() {
  auto make_timer = [](c10::Device) { return std::make_unique<IdleTimer>(); };
  c10d::TimerRegistry()->Register(device_type, make_timer, c10::REGISTRY_PREFERRED);
  c10::SetAllocator(device_type, &device_allocator, /*priority=*/1);
  c10::impl::DeviceGuardImplRegistrar(device_type, new DeviceGuard());
}

void register_compute_operation(const char* name) { register_kernel<&run_compute_operation>(name); }
void register_host_operation(const char* name) { register_kernel<&run_host_operation>(name); }
void register_view_operation(const char* name) { register_kernel<&run_view_operation>(name); }
void register_storage_operation(const char* name) { register_kernel<&run_storage_operation>(name); }

void set_default_generator(c10::GeneratorImpl* generator) {
  default_generator = new at::Generator(c10::intrusive_ptr<c10::GeneratorImpl>::reclaim_copy(generator));
}

void set_device_count(int count) { device_count = count; }
void set_device_index(int index) { device_index = index; }
int get_device_index() { return device_index; }

void set_capacity(long bytes) { capacity_bytes = bytes; }
long get_capacity() { return capacity_bytes; }
long get_live_bytes() { return live_bytes; }
long get_peak_bytes() { return peak_bytes; }
void reset_peak_bytes() { peak_bytes = live_bytes.load(); }

// Returns false if the memory does not suffice, since an exception cannot pass through ctypes.
bool try_resize_storage(c10::StorageImpl* storage, long bytes) {
  try {
    resize_storage(storage, bytes);
  } catch (const c10::OutOfMemoryError&) {
    return false;
  }
  return true;
}

void set_wait_callback(int (*callback)(const char*)) { on_wait = callback; }
void add_launch(const char* name, const char* dtype) { count_launch(name, dtype); }
int add_emulation_depth(int change) { return emulation_depth += change; }

// Returns a line for each operation and dtype, with their count after a tab.
const char* list_launches() {
  static thread_local std::string text;
  text.clear();
  std::lock_guard<std::mutex> guard(launches_lock);
  for (const auto& [key, count] : launches) {
    text += key + "\t" + std::to_string(count) + "\n";
  }
  return text.c_str();
}

}  // extern "C"
