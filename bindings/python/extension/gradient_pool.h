// Keeps blocks of shared memory for gradients, so that no step pays for new pages.
#pragma once

#include <cstddef>
#include <deque>
#include <mutex>
#include <set>
#include <unordered_map>

namespace hvd::python {

// Any thread may call it, with or without the GIL.
class GradientPool {
 public:
  static GradientPool& instance();

  // From now on it serves these sizes, and holds at most `limit` bytes in new blocks. No earlier
  // block is used again, since a job that has failed may have made it private.
  void reset(std::set<std::size_t> sizes, std::size_t limit);

  // Returns null for any other size, and when the limit is reached.
  void* take(std::size_t bytes) noexcept;
  // Returns false if the memory is not from take().
  bool give_back(void* memory) noexcept;
  bool owns(void* memory);

 private:
  struct Block {
    void* memory;
    std::size_t bytes;
    bool is_reusable = true;
  };

  GradientPool();
  void free(const Block& block);
  void free_spares_above(std::size_t limit);

  std::mutex mutex_;  // Guards the members below. It is held during a fork.
  std::set<std::size_t> sizes_;
  std::size_t limit_ = 0;
  std::size_t held_bytes_ = 0;  // In reusable blocks.
  std::unordered_map<void*, Block> in_use_;
  std::deque<Block> spares_;  // The oldest is first.
};

}  // namespace hvd::python
