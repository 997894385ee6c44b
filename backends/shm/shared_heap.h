// Memory that a program allocates for its tensors, and that the other ranks of its host can map.
//
// To the program it behaves as ordinary memory: it outlives the job, and a forked child gets a
// private copy.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <map>
#include <mutex>
#include <optional>

#include "common/descriptor.h"

namespace hvd {

// All blocks lie in one memfd, so that a peer needs only one mapping. Any thread may call it.
class SharedHeap {
 public:
  struct File {
    std::uint64_t number = 0;  // It changes whenever the heap starts a new file.
    std::uint64_t bytes = 0;

    bool operator==(const File&) const = default;
  };

  SharedHeap() = default;
  SharedHeap(const SharedHeap&) = delete;
  SharedHeap& operator=(const SharedHeap&) = delete;
  ~SharedHeap();

  // Returns whole pages on this thread's NUMA node. They are private if the system refuses to share
  // them. Throws an Error of kind kSystem if there is no memory.
  std::byte* allocate(std::size_t bytes);
  // Throws an Error of kind kInvalidArgument unless `memory` is the start of a block.
  void free(std::byte* memory);

  // The first page of the file.
  struct Header {
    // The file's contents are gone. Whatever a peer has read from it is invalid if this is set
    // afterwards.
    std::atomic<bool> is_revoked;
  };

  File file();
  // Throws unless that is still the heap's file.
  Descriptor open_file(std::uint64_t number);
  // Where these bytes lie in the file, if they do.
  std::optional<std::uint64_t> offset_of(const std::byte* memory, std::size_t bytes);

  // Makes all present blocks private, so that no peer can write to them any more. They keep their
  // addresses and contents, and other threads may use them meanwhile.
  void revoke();

  // A fork waits between these two calls, so that no child inherits a descriptor of a heap.
  void hold_forks();
  void release_forks();

  // The three handlers for pthread_atfork.
  void before_fork();
  void after_fork_in_parent();
  void after_fork_in_child();

 private:
  struct Block {
    std::size_t bytes = 0;
    std::optional<std::uint64_t> offset;  // Absent if the block is private.
    std::byte* copy_for_child = nullptr;
  };

  std::optional<std::uint64_t> share(std::byte* memory, std::size_t bytes);
  void revoke_locked();
  void drop_copies();
  void leave_file();

  std::mutex mutex_;  // Guards the members below. It is held during a fork.
  std::map<std::byte*, Block, std::less<>> blocks_;
  std::map<std::uint64_t, std::size_t> used_ranges_;  // Of the file: each offset and its size.
  Descriptor descriptor_;
  File file_;
  bool has_copies_ = false;
  int fork_holds_ = 0;
  std::condition_variable forks_released_;
};

}  // namespace hvd
