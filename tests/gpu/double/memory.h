// Device memory that the host cannot access, pinned memory, and the detection of data races.
//
// Accesses are checked when they are queued, so the result does not depend on how the streams run.
#pragma once

#include <memory>
#include <optional>
#include <set>

#include "streams.h"

namespace simgpu {

using Address = std::uint64_t;
inline Address address_of(const void* pointer) { return reinterpret_cast<Address>(pointer); }

enum class Owner { kDriver, kUser, kPinned };

struct Allocation {
  struct Access {
    const Stream* stream;
    std::uint64_t step;
    Address begin;
    Address end;
    bool is_write;
    std::string_view what;
  };

  Address address = 0;
  std::size_t size = 0;
  int device = 0;
  Owner owner = Owner::kDriver;
  Stream* stream = nullptr;  // Null unless it was allocated in a stream's order.
  std::set<Stream*> recorded_streams;
  std::shared_ptr<std::byte> contents;
  std::vector<Access> accesses;  // Those that a later one could still conflict with.
};

// Bytes that are known to lie within one allocation, which it keeps alive. It may be empty.
struct Range {
  std::shared_ptr<Allocation> allocation;
  Address address = 0;
  std::size_t size = 0;

  std::byte* data() const {
    return size == 0 ? nullptr : allocation->contents.get() + (address - allocation->address);
  }
  bool overlaps(const Range& other) const {
    return size > 0 && other.size > 0 && address < other.address + other.size &&
           other.address < address + size;
  }
};

bool is_device_address(Address address);
std::size_t free_bytes(int device);
// Returns 0 if there is not enough memory.
Address allocate(Owner owner, int device, std::size_t size, Stream* stream);
// The device allocation that holds this byte.
Allocation& find_allocation(Address address);
// Without a stream, the host must have waited for all uses.
void deallocate(Owner owner, Address address, Stream* stream);

Range device_range(Address address, std::size_t size, int device, std::size_t alignment = 1);
// Returns nothing if the memory is pageable.
std::optional<Range> pinned_range(const void* pointer, std::size_t size);

// These record an access by the most recently queued step. `what` must be a string literal.
void note_read(const Stream& stream, const Range& range, std::string_view what);
void note_write(const Stream& stream, const Range& range, std::string_view what);

void upload(Stream& stream, Address to, const void* from, std::size_t size);
// Returns whether the copy blocked, as it does for pageable memory.
bool download(Stream& stream, void* to, Address from, std::size_t size);
void copy(Stream& stream, Address to, Address from, std::size_t size);
// The same, but the source and the target may be on any devices.
void copy_between_devices(Stream& stream, Address to, Address from, std::size_t size);

}  // namespace simgpu
