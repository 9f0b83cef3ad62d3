// What the whole simulator shares: which device it is, and the counts of launches and host waits.
#pragma once

#include <c10/core/Device.h>
#include <c10/core/DispatchKey.h>
#include <c10/util/Exception.h>

#include <atomic>
#include <map>
#include <mutex>
#include <string>

namespace simulator {

inline c10::DeviceType device_type;
inline c10::DispatchKey dispatch_key;
inline std::atomic<int> device_count{1};
// A process drives one device, so all its threads share the index.
inline std::atomic<int> device_index{0};

inline c10::Device current_device() {
  return c10::Device(device_type, static_cast<c10::DeviceIndex>(device_index.load()));
}

inline std::mutex launches_lock;
// The keys are an operation's name and a dtype, with a tab between them.
inline std::map<std::string, long> launches;
// It is above 0 while an emulated kernel runs, whose inner operations a real device would not launch.
inline thread_local int emulation_depth = 0;
// It records a wait, and returns whether waits are forbidden.
inline int (*on_wait)(const char* reason) = nullptr;

inline void count_launch(const std::string& name, const std::string& dtype) {
  if (emulation_depth > 0) {
    return;
  }
  std::lock_guard<std::mutex> guard(launches_lock);
  launches[name + "\t" + dtype]++;
}

inline void wait_for_device(const std::string& reason) {
  if (emulation_depth > 0 || on_wait == nullptr) {
    return;
  }
  TORCH_CHECK(!on_wait(reason.c_str()), "called a synchronizing CUDA operation: ", reason);
}

}  // namespace simulator
