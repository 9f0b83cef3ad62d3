// The interfaces through which torch's C++ code learns about an accelerator: hooks, streams and generators.
#pragma once

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/Tensor.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/csrc/distributed/c10d/reducer_timer.hpp>

#include "memory.h"
#include "state.h"

namespace simulator {

// A generator of the device's type, which draws from a CPU generator of its own.
struct DeviceGenerator : c10::GeneratorImpl {
  at::Generator host = at::detail::createCPUGenerator();

  DeviceGenerator() : c10::GeneratorImpl(current_device(), c10::DispatchKeySet(dispatch_key)) {}
  void set_current_seed(uint64_t seed) override { host.set_current_seed(seed); }
  uint64_t current_seed() const override { return host.current_seed(); }
  uint64_t seed() override { return host.seed(); }
  void set_offset(uint64_t offset) override { host.set_offset(offset); }
  uint64_t get_offset() const override { return host.get_offset(); }
  void set_state(const c10::TensorImpl& state) override { host.unsafeGetGeneratorImpl()->set_state(state); }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override { return host.unsafeGetGeneratorImpl()->get_state(); }

  DeviceGenerator* clone_impl() const override {
    auto* copy = new DeviceGenerator();
    copy->host = host.clone();
    return copy;
  }
};

// Python owns the generator that this points to, and it is never destroyed.
inline at::Generator* default_generator = nullptr;

inline at::Generator host_generator(const at::Generator& generator) {
  TORCH_CHECK(generator.device().type() == device_type, "Expected a '", device_type,
              "' device type for generator but found '", generator.device().type(), "'");
  return static_cast<DeviceGenerator*>(generator.unsafeGetGeneratorImpl())->host;
}

// There is one stream, and its work is done as soon as it is queued.
struct DeviceGuard : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return device_type; }
  c10::DeviceIndex deviceCount() const noexcept override { return device_count; }
  c10::Device getDevice() const override { return current_device(); }
  c10::Device exchangeDevice(c10::Device) const override { return current_device(); }
  void setDevice(c10::Device) const override {}
  void uncheckedSetDevice(c10::Device) const noexcept override {}

  c10::Stream getStream(c10::Device) const override { return c10::Stream(c10::Stream::DEFAULT, current_device()); }
  c10::Stream getDefaultStream(c10::Device device) const override { return getStream(device); }
  c10::Stream getNewStream(c10::Device device, int) const override { return getStream(device); }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool) const override { return getStream(device); }
  c10::Stream exchangeStream(c10::Stream stream) const override { return stream; }
  bool queryStream(const c10::Stream&) const override { return true; }

  void record(void** event, const c10::Stream&, const c10::DeviceIndex, const c10::EventFlag) const override {
    *event = &device_allocator;  // Any pointer but null marks an event as recorded.
  }
  void block(void*, const c10::Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  double elapsedTime(void*, void*, const c10::DeviceIndex) const override { return 1; }

  void synchronizeStream(const c10::Stream&) const override { wait_for_device("synchronize"); }
  void synchronizeEvent(void*) const override { wait_for_device("synchronize"); }
  void synchronizeDevice(const c10::DeviceIndex) const override { wait_for_device("synchronize"); }
};

template <class Interface>
struct Hooks : Interface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  c10::DeviceIndex deviceCount() const override { return device_count; }
  c10::DeviceIndex getCurrentDevice() const override { return device_index; }
  bool isPinnedPtr(const void* pointer) const override { return is_pinned(pointer); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex) const override { return *default_generator; }
  at::Generator getNewGenerator(c10::DeviceIndex) const override { return at::make_generator<DeviceGenerator>(); }
};

struct CudaHooks : Hooks<at::CUDAHooksInterface> {
  bool hasCUDA() const override { return true; }
  int getNumGPUs() const override { return device_count; }
  c10::DeviceIndex current_device() const override { return device_index; }
  c10::Allocator* getCUDADeviceAllocator() const override { return &device_allocator; }
};

// DDP needs a timer for each type of device.
struct IdleTimer : c10d::Timer {
  std::optional<int64_t> measureDifference(Event, Event) override { return std::nullopt; }
};

}  // namespace simulator
