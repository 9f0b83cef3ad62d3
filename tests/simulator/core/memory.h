// The device's memory and the host's pinned memory. Both are ordinary host memory with some bookkeeping.
#pragma once

#include <c10/core/Allocator.h>
#include <c10/core/StorageImpl.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "state.h"

namespace simulator {

// torch's caching allocator rounds every request up to a multiple of this.
constexpr long kBlockBytes = 512;
// A block's size is kept in a header before it, which is as long as the alignment that CPU kernels like.
constexpr long kHeaderBytes = 64;

inline std::atomic<long> live_bytes{0};
inline std::atomic<long> peak_bytes{0};
inline std::atomic<long> capacity_bytes{0};

struct DeviceAllocator : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    if (bytes == 0) {
      return {nullptr, nullptr, release, current_device()};
    }
    const long size = (bytes + kBlockBytes - 1) / kBlockBytes * kBlockBytes;
    TORCH_CHECK_WITH(OutOfMemoryError, live_bytes + size <= capacity_bytes,
                     device_type == c10::kCUDA ? "CUDA" : "NPU", " out of memory. Tried to allocate ", bytes, " bytes.");
    char* header = static_cast<char*>(std::aligned_alloc(kHeaderBytes, kHeaderBytes + size));
    TORCH_CHECK(header != nullptr, "The host cannot hold another ", size, " bytes of the simulated device's memory.");
    *reinterpret_cast<long*>(header) = size;
    // These bytes are NaN in every floating-point type, so reading memory that was never written shows.
    std::memset(header + kHeaderBytes, 0xFF, size);
    const long live = live_bytes += size;
    if (live > peak_bytes) {
      peak_bytes = live;
    }
    return {header + kHeaderBytes, header, release, current_device()};
  }

  void copy_data(void* target, const void* source, size_t bytes) const override {
    std::memcpy(target, source, bytes);
  }

  static void release(void* header) {
    if (header != nullptr) {
      live_bytes -= *static_cast<long*>(header);
      std::free(header);
    }
  }
};

inline std::mutex pinned_lock;
// It maps each block's start to its size. It is never destroyed, since tensors may be freed after static objects.
inline auto& pinned_blocks = *new std::map<const char*, size_t>();

struct PinnedAllocator : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    char* block = static_cast<char*>(std::aligned_alloc(kHeaderBytes, (bytes / kHeaderBytes + 1) * kHeaderBytes));
    TORCH_CHECK(block != nullptr, "The host cannot pin another ", bytes, " bytes.");
    std::lock_guard<std::mutex> guard(pinned_lock);
    pinned_blocks[block] = bytes;
    return {block, block, release, c10::kCPU};
  }

  void copy_data(void* target, const void* source, size_t bytes) const override {
    std::memcpy(target, source, bytes);
  }

  static void release(void* block) {
    std::lock_guard<std::mutex> guard(pinned_lock);
    pinned_blocks.erase(static_cast<char*>(block));
    std::free(block);
  }
};

inline DeviceAllocator device_allocator;
inline PinnedAllocator pinned_allocator;

inline bool is_pinned(const void* pointer) {
  const char* address = static_cast<const char*>(pointer);
  std::lock_guard<std::mutex> guard(pinned_lock);
  auto block = pinned_blocks.upper_bound(address);
  if (block == pinned_blocks.begin()) {
    return false;
  }
  --block;
  return address <= block->first + block->second;
}

inline void resize_storage(c10::StorageImpl* storage, size_t bytes) {
  c10::DataPtr fresh = device_allocator.allocate(bytes);
  const size_t kept = std::min(bytes, storage->nbytes());
  if (kept > 0) {
    std::memcpy(fresh.get(), storage->data(), kept);
  }
  storage->set_data_ptr_noswap(std::move(fresh));
  storage->set_nbytes(bytes);
}

}  // namespace simulator
