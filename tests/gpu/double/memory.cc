#include "memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>

namespace simgpu {
namespace {

constexpr std::size_t kAlignment = 256;
constexpr std::size_t kAddressSpace = std::size_t{64} << 30U;
constexpr int kFreshGarbage = 0x7b;
constexpr int kFreedGarbage = 0xdd;

struct Memory {
  // Device addresses lie in this range, so that an access from the host faults.
  Address base = address_of(
      mmap(nullptr, kAddressSpace, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
  Address next = base;
  std::map<Address, std::shared_ptr<Allocation>> live;
};
Memory& memory() { return lasting<Memory>(); }

std::string hex(Address address) { return text("0x", std::hex, address); }

std::int64_t& live_counter(Owner owner) {
  if (owner == Owner::kPinned) return counter("live_pinned");
  return counter(owner == Owner::kUser ? "live_user_allocations" : "live_allocations");
}

std::shared_ptr<Allocation> holder_of(Address address) {
  auto found = memory().live.upper_bound(address);
  if (found == memory().live.begin()) return nullptr;
  --found;
  return address - found->first < found->second->size ? found->second : nullptr;
}

// Addresses are reused as late as possible, so that a stale one is recognised.
Address take_addresses(std::size_t size) {
  Memory& state = memory();
  require(state.base != address_of(MAP_FAILED), "cannot reserve addresses for device memory");
  for (int laps = 0; laps < 2;) {
    if (!is_device_address(state.next + size)) {
      state.next = state.base;
      ++laps;
    }
    const Address start = state.next;
    state.next += size;
    const auto later = state.live.lower_bound(start);
    if (!holder_of(start) && (later == state.live.end() || later->first >= state.next))
      return start;
  }
  return 0;
}

Range range_within(const std::shared_ptr<Allocation>& holder, Address address, std::size_t size) {
  const std::size_t offset = address - holder->address;
  require(size <= holder->size - offset, size, " bytes at offset ", offset,
          " are out of the bounds of an allocation of ", holder->size);
  return {holder, address, size};
}

void check_order(const Allocation& allocation, const Allocation::Access& access,
                 const Clock& clock) {
  for (const Allocation::Access& earlier : allocation.accesses) {
    if (earlier.end <= access.begin || access.end <= earlier.begin) continue;
    if (!earlier.is_write && !access.is_write) continue;
    if (clock.at(earlier.stream->id) >= earlier.step) continue;
    return report(text(access.what, " on ", access.stream ? access.stream->name : "the host",
                       " is not ordered after ", earlier.what, " on ", earlier.stream->name, " (",
                       access.end - access.begin, " bytes at ", hex(access.begin), ")"));
  }
}

void note(const Stream& stream, const Range& range, bool is_write, std::string_view what) {
  if (range.size == 0) return;
  const Allocation::Access access{&stream,       stream.clock.at(stream.id),
                                  range.address, range.address + range.size,
                                  is_write,      what};
  check_order(*range.allocation, access, stream.clock);
  std::erase_if(range.allocation->accesses, [&](const Allocation::Access& earlier) {
    if (host_clock().at(earlier.stream->id) >= earlier.step) return true;
    const bool is_covered = access.begin <= earlier.begin && earlier.end <= access.end;
    return is_covered && (is_write || !earlier.is_write) &&
           stream.clock.at(earlier.stream->id) >= earlier.step;
  });
  range.allocation->accesses.push_back(access);
}

void enqueue_copy(Stream& stream, const Range& to, const Range& from, std::string_view what) {
  enqueue(stream, [to, from] {
    std::copy_n(from.data(), from.size, to.data());
    return true;
  });
  note_read(stream, from, what);
  note_write(stream, to, what);
}

}  // namespace

bool is_device_address(Address address) { return address - memory().base < kAddressSpace; }

std::size_t free_bytes(int device) {
  auto left = static_cast<std::size_t>(option("memory_mib")) << 20U;
  for (const auto& [address, allocation] : memory().live) {
    if (allocation->owner == Owner::kPinned || allocation->device != device) continue;
    left -= std::min(left, allocation->size);
  }
  return left;
}

Address allocate(Owner owner, int device, std::size_t size, Stream* stream) {
  require(size > 0, "an allocation of 0 bytes");
  if (size > (owner == Owner::kPinned ? kAddressSpace : free_bytes(device))) return 0;
  const std::size_t padded = (size + kAlignment - 1) / kAlignment * kAlignment;
  auto allocation = std::make_shared<Allocation>(
      Allocation{.size = size, .device = device, .owner = owner, .stream = stream});
  allocation->contents.reset(static_cast<std::byte*>(std::aligned_alloc(kAlignment, padded)),
                             std::free);
  if (!allocation->contents) return 0;
  std::memset(allocation->contents.get(), kFreshGarbage, size);
  // The gap keeps a pointer past the end out of the next allocation.
  const Address address = owner == Owner::kPinned ? address_of(allocation->contents.get())
                                                  : take_addresses(padded + kAlignment);
  if (address == 0) return 0;
  allocation->address = address;
  memory().live[address] = allocation;
  ++live_counter(owner);
  if (stream != nullptr) {
    enqueue(*stream, [] { return true; });
    note_write(*stream, {allocation, address, size}, "the allocation");
  }
  return address;
}

Allocation& find_allocation(Address address) {
  require(is_device_address(address), hex(address), " is not device memory");
  const auto holder = holder_of(address);
  require(holder != nullptr, hex(address), " has been freed, or was never allocated");
  return *holder;
}

void deallocate(Owner owner, Address address, Stream* stream) {
  const auto allocation = holder_of(address);
  require(allocation && allocation->address == address, hex(address),
          " has been freed already, or is not the start of an allocation");
  require(allocation->owner == owner, hex(address), " came from another allocator");
  Clock clock = host_clock();
  if (stream != nullptr) {
    require(stream->device == allocation->device, "memory of device ", allocation->device,
            " is freed on ", stream->name);
    enqueue(*stream, [allocation] {
      if (allocation->recorded_streams.empty()) {
        std::memset(allocation->contents.get(), kFreedGarbage, allocation->size);
      }
      return true;
    });
    clock.join(stream->clock);
  }
  for (const Stream* recorded : allocation->recorded_streams) clock.join(recorded->clock);
  check_order(*allocation, {stream, 0, address, address + allocation->size, true, "the free"},
              clock);
  memory().live.erase(address);
  --live_counter(owner);
}

Range device_range(Address address, std::size_t size, int device, std::size_t alignment) {
  if (size == 0) return {};
  const int home = find_allocation(address).device;
  require(home == device, "memory of device ", home, " is used on device ", device);
  require(address % alignment == 0, hex(address), " is not aligned to ", alignment);
  return range_within(holder_of(address), address, size);
}

std::optional<Range> pinned_range(const void* pointer, std::size_t size) {
  const Address address = address_of(pointer);
  if (size == 0) return Range{};
  require(address != 0 && !is_device_address(address), hex(address), " is not host memory");
  const auto holder = holder_of(address);
  if (!holder) return std::nullopt;
  return range_within(holder, address, size);
}

void note_read(const Stream& stream, const Range& range, std::string_view what) {
  note(stream, range, false, what);
}

void note_write(const Stream& stream, const Range& range, std::string_view what) {
  note(stream, range, true, what);
}

void upload(Stream& stream, Address to, const void* from, std::size_t size) {
  const Range target = device_range(to, size, stream.device);
  if (const auto pinned = pinned_range(from, size)) {
    return enqueue_copy(stream, target, *pinned, "an upload");
  }
  const auto* first = static_cast<const std::byte*>(from);
  enqueue(stream, [target, bytes = std::vector(first, first + size)] {
    std::ranges::copy(bytes, target.data());
    return true;
  });
  note_write(stream, target, "an upload");
}

bool download(Stream& stream, void* to, Address from, std::size_t size) {
  const Range source = device_range(from, size, stream.device);
  if (const auto pinned = pinned_range(to, size)) {
    enqueue_copy(stream, *pinned, source, "a download");
    return false;
  }
  enqueue(stream, [source, to] {
    std::memcpy(to, source.data(), source.size);
    return true;
  });
  note_read(stream, source, "a download");
  synchronize(mark(stream));
  return true;
}

void copy(Stream& stream, Address to, Address from, std::size_t size) {
  const Range target = device_range(to, size, stream.device);
  const Range source = device_range(from, size, stream.device);
  require(!target.overlaps(source), "the source and the target overlap");
  enqueue_copy(stream, target, source, "a copy");
}

void copy_between_devices(Stream& stream, Address to, Address from, std::size_t size) {
  const Range target = device_range(to, size, find_allocation(to).device);
  const Range source = device_range(from, size, find_allocation(from).device);
  require(!target.overlaps(source), "the source and the target overlap");
  enqueue_copy(stream, target, source, "a copy");
}

}  // namespace simgpu
