// The simulated CUDA runtime's allocations and copies.
#include <cstring>

#include "memory.h"
#include "runtime.h"

namespace simgpu::runtime {
namespace {

// The start of cudaPointerAttributes.
struct PointerAttributes {
  enum class Type : int { kPageable, kPinned, kDevice };

  Type type = Type::kPageable;
  int device = 0;
  const void* on_device = nullptr;
  const void* on_host = nullptr;
};

Error allocate_for(std::string_view function, Owner owner, void** pointer, std::size_t size) {
  return call(function, [&](Error& error) {
    const Address address = size == 0 ? 0 : allocate(owner, use_device(), size, nullptr);
    *pointer = reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr)
    if (address == 0 && size > 0) error = kOutOfMemory;
  });
}

// Infers the direction of the copy from the addresses, as cudaMemcpyDefault does.
void copy_any(Stream& stream, void* to, const void* from, std::size_t size) {
  if (size == 0) return;
  if (!is_device_address(address_of(to))) {
    download(stream, to, address_of(from), size);
  } else if (!is_device_address(address_of(from))) {
    upload(stream, address_of(to), from, size);
  } else {
    copy_between_devices(stream, address_of(to), address_of(from), size);
  }
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming): the runtime's own names.
extern "C" {

SIMGPU_API Error cudaMemGetInfo(std::size_t* free, std::size_t* total) {
  return call(__func__, [&] {
    *free = free_bytes(use_device());
    *total = static_cast<std::size_t>(option("memory_mib")) << 20U;
  });
}

SIMGPU_API Error cudaMalloc(void** pointer, std::size_t size) {
  return allocate_for(__func__, Owner::kUser, pointer, size);
}

SIMGPU_API Error cudaFree(void* pointer) {
  return call(__func__, [&] {
    use_device();
    if (pointer == nullptr) return;
    synchronize_device(find_allocation(address_of(pointer)).device);
    deallocate(Owner::kUser, address_of(pointer), nullptr);
  });
}

SIMGPU_API Error cudaHostAlloc(void** pointer, std::size_t size, unsigned /*flags*/) {
  return allocate_for(__func__, Owner::kPinned, pointer, size);
}

SIMGPU_API Error cudaMallocHost(void** pointer, std::size_t size) {
  return allocate_for(__func__, Owner::kPinned, pointer, size);
}

SIMGPU_API Error cudaFreeHost(void* pointer) {
  return call(__func__, [&] {
    if (pointer == nullptr) return;
    synchronize_device(use_device());
    deallocate(Owner::kPinned, address_of(pointer), nullptr);
  });
}

SIMGPU_API Error cudaPointerGetAttributes(PointerAttributes* attributes, const void* pointer) {
  using Type = PointerAttributes::Type;
  return call(__func__, [&] {
    *attributes = {};
    if (is_device_address(address_of(pointer))) {
      *attributes = {Type::kDevice, find_allocation(address_of(pointer)).device, pointer, nullptr};
    } else if (const auto pinned = pointer == nullptr ? std::nullopt : pinned_range(pointer, 1)) {
      *attributes = {Type::kPinned, pinned->allocation->device, pointer, pointer};
    }
  });
}

SIMGPU_API Error cudaMemcpyAsync(void* to, const void* from, std::size_t size, int /*direction*/,
                                 void* stream) {
  return call(__func__, [&] { copy_any(stream_of(stream), to, from, size); });
}

SIMGPU_API Error cudaMemcpyPeerAsync(void* to, int /*to_device*/, const void* from,
                                     int /*from_device*/, std::size_t size, void* stream) {
  return call(__func__, [&] { copy_any(stream_of(stream), to, from, size); });
}

SIMGPU_API Error cudaMemcpy(void* to, const void* from, std::size_t size, int /*direction*/) {
  return call(__func__, [&] {
    Stream& stream = stream_of(nullptr);
    copy_any(stream, to, from, size);
    const bool is_within_devices =
        is_device_address(address_of(to)) && is_device_address(address_of(from));
    if (!is_within_devices) synchronize(mark(stream));
  });
}

SIMGPU_API Error cudaMemsetAsync(void* to, int value, std::size_t size, void* handle) {
  return call(__func__, [&] {
    if (size == 0) return;
    Stream& stream = stream_of(handle);
    const Range target = device_range(address_of(to), size, stream.device);
    enqueue(stream, [target, value] {
      std::memset(target.data(), value, target.size);
      return true;
    });
    note_write(stream, target, "a memset");
  });
}

SIMGPU_API Error cudaMemset(void* to, int value, std::size_t size) {
  return cudaMemsetAsync(to, value, size, nullptr);
}

}  // extern "C"
// NOLINTEND(readability-identifier-naming)

}  // namespace simgpu::runtime
