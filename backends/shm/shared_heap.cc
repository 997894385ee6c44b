#include "backends/shm/shared_heap.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cstring>
#include <utility>

#include "backends/shm/segment.h"
#include "common/error.h"

namespace hvd {
namespace {

constexpr int kReadWrite = PROT_READ | PROT_WRITE;

std::byte* map_private(std::size_t bytes) {
  void* memory = ::mmap(nullptr, bytes, kReadWrite, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  return memory == MAP_FAILED ? nullptr : static_cast<std::byte*>(memory);
}

bool map_over(std::byte* memory, std::size_t bytes, int flags, const Descriptor& file,
              std::uint64_t offset) {
  return ::mmap(memory, bytes, kReadWrite, flags | MAP_FIXED, file.get(),
                static_cast<off_t>(offset)) != MAP_FAILED;
}

}  // namespace

SharedHeap::~SharedHeap() {
  drop_copies();
  for (const auto& [memory, block] : blocks_) ::munmap(memory, block.bytes);
}

std::byte* SharedHeap::allocate(std::size_t bytes) {
  // The kernel refuses private memory that the host could never provide. For shared memory it would
  // go on until it kills a process.
  std::byte* memory = map_private(bytes);
  if (memory == nullptr) throw system_error(fmt::format("allocate {} bytes", bytes));
  bytes = whole_pages(bytes);
  const std::scoped_lock lock(mutex_);
  drop_copies();
  blocks_[memory] = {.bytes = bytes, .offset = share(memory, bytes)};
  return memory;
}

// Replaces the private pages at `memory` by the first range of the file that is free and fits.
std::optional<std::uint64_t> SharedHeap::share(std::byte* memory, std::size_t bytes) {
  std::uint64_t offset = whole_pages(sizeof(Header));
  for (const auto& [start, size] : used_ranges_) {
    if (start - offset >= bytes) break;
    offset = start + size;
  }
  try {
    if (!descriptor_) descriptor_ = create_shared_file("hvd-heap", 0);
    if (offset + bytes > file_.bytes) {
      // Leave room, since the peers must map the file again whenever it has grown.
      const std::size_t grown = whole_pages(offset + bytes + file_.bytes / 2);
      resize_shared_file(descriptor_, grown);
      file_.bytes = grown;
    }
  } catch (const Error&) {
    return std::nullopt;
  }
  if (!map_over(memory, bytes, MAP_SHARED | MAP_POPULATE, descriptor_, offset)) {
    const Error refusal = system_error("map shared memory");
    ::munmap(memory, bytes);
    throw Error(refusal);
  }
  used_ranges_[offset] = bytes;
  return offset;
}

void SharedHeap::free(std::byte* memory) {
  const std::scoped_lock lock(mutex_);
  const auto found = blocks_.find(memory);
  if (found == blocks_.end()) {
    throw Error(ErrorKind::kInvalidArgument,
                "this memory is not from hvd_allocate_shared, or has been freed already");
  }
  drop_copies();
  const Block& block = found->second;
  if (block.offset) {
    ::madvise(memory, block.bytes, MADV_REMOVE);
    used_ranges_.erase(*block.offset);
  }
  ::munmap(memory, block.bytes);
  blocks_.erase(found);
}

SharedHeap::File SharedHeap::file() {
  const std::scoped_lock lock(mutex_);
  drop_copies();
  return file_;
}

Descriptor SharedHeap::open_file(std::uint64_t number) {
  const std::scoped_lock lock(mutex_);
  if (number != file_.number) throw Error(ErrorKind::kSystem, "the shared heap has been revoked");
  return descriptor_.duplicate();
}

std::optional<std::uint64_t> SharedHeap::offset_of(const std::byte* memory, std::size_t bytes) {
  const std::scoped_lock lock(mutex_);
  const auto next = blocks_.upper_bound(memory);
  if (next == blocks_.begin()) return std::nullopt;
  const auto& [start, block] = *std::prev(next);
  const std::size_t skipped =
      reinterpret_cast<std::uintptr_t>(memory) - reinterpret_cast<std::uintptr_t>(start);
  if (!block.offset || skipped + bytes > block.bytes) return std::nullopt;
  return *block.offset + skipped;
}

void SharedHeap::revoke() {
  const std::scoped_lock lock(mutex_);
  revoke_locked();
}

// A private mapping of a file shows later writes to the file in each page that it has not written
// to itself. So this writes to every page, without changing it. Those mappings keep the file open,
// so it is emptied.
void SharedHeap::revoke_locked() {
  if (!descriptor_) return;
  const std::size_t page = whole_pages(1);
  bool are_all_private = true;
  for (const auto& [memory, block] : blocks_) {
    if (!block.offset) continue;
    are_all_private &= map_over(memory, block.bytes, MAP_PRIVATE, descriptor_, *block.offset);
    for (std::size_t done = 0; done < block.bytes; done += page) {
      reinterpret_cast<volatile std::atomic<std::uint8_t>*>(memory + done)->fetch_add(0);
    }
  }
  const Header revoked{true};
  if (::pwrite(descriptor_.get(), &revoked, sizeof(revoked), 0) > 0 && are_all_private) {
    ::fallocate(descriptor_.get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE,
                static_cast<off_t>(page), static_cast<off_t>(file_.bytes));
  }
  leave_file();
}

void SharedHeap::hold_forks() {
  const std::scoped_lock lock(mutex_);
  ++fork_holds_;
}

void SharedHeap::release_forks() {
  const std::scoped_lock lock(mutex_);
  --fork_holds_;
  forks_released_.notify_all();
}

// The copies are made in the parent, which may change the blocks as soon as fork returns. They are
// kept until the heap is next used, so that a data loader's workers all share the same pages.
void SharedHeap::before_fork() {
  std::unique_lock lock(mutex_);
  forks_released_.wait(lock, [this] { return fork_holds_ == 0; });
  lock.release();
  for (auto& [memory, block] : blocks_) {
    if (!block.offset) continue;
    std::byte*& copy = block.copy_for_child;
    if (copy == nullptr) copy = map_private(block.bytes);
    if (copy == nullptr) {
      // There is no room for copies, and private blocks need none.
      drop_copies();
      return revoke_locked();
    }
    has_copies_ = true;
    if (std::memcmp(copy, memory, block.bytes) != 0) std::memcpy(copy, memory, block.bytes);
  }
}

void SharedHeap::after_fork_in_parent() { mutex_.unlock(); }

void SharedHeap::after_fork_in_child() {
  for (auto& [memory, block] : blocks_) {
    if (!block.offset) continue;
    std::byte* copy = std::exchange(block.copy_for_child, nullptr);
    // The child must never write to its parent's block.
    if (::mremap(copy, block.bytes, block.bytes, MREMAP_MAYMOVE | MREMAP_FIXED, memory) != memory) {
      ::mprotect(memory, block.bytes, PROT_NONE);
    }
  }
  leave_file();
  mutex_.unlock();
}

void SharedHeap::drop_copies() {
  if (!std::exchange(has_copies_, false)) return;
  for (auto& [memory, block] : blocks_) {
    if (block.copy_for_child != nullptr) {
      ::munmap(std::exchange(block.copy_for_child, nullptr), block.bytes);
    }
  }
}

void SharedHeap::leave_file() {
  for (auto& [memory, block] : blocks_) block.offset.reset();
  used_ranges_.clear();
  descriptor_.close();
  file_ = {.number = file_.number + 1};
}

}  // namespace hvd
