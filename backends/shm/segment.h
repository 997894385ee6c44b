// The memory that the ranks of one host share: a header, then two slots per rank.
#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "backends/interface/spans.h"
#include "common/deadline.h"
#include "common/descriptor.h"

namespace hvd {

// A futex in shared memory, on which ranks sleep until a condition changes.
// Zero bytes are a valid initial state. No wake-up is lost if the change and the condition use
// sequentially consistent atomics: either the notifier sees the sleeper, or the sleeper sees the
// change.
class Futex {
 public:
  bool has_sleepers() const { return sleepers_ > 0; }

  // Call after the change. Costs no system call while nobody sleeps.
  void notify() {
    if (has_sleepers()) wake_all();
  }

  // Sleeps once, unless `condition` holds. May return early.
  template <typename Condition>
  void sleep_unless(Condition condition, Deadline deadline) {
    ++sleepers_;
    const std::uint32_t seen = notifications_;
    if (!condition()) sleep(seen, deadline);
    --sleepers_;
  }

 private:
  void wake_all();
  void sleep(std::uint32_t seen, Deadline deadline);

  std::atomic<std::uint32_t> notifications_;
  std::atomic<std::uint32_t> sleepers_;
};

// A memfd has no name in any folder, so nothing is left behind, and the size of /dev/shm does not
// matter. `label` shows in /proc.
Descriptor create_shared_file(const char* label, std::size_t bytes);
void resize_shared_file(const Descriptor& file, std::size_t bytes);

// Rounds up.
std::size_t whole_pages(std::size_t bytes);

// Mapped memory, which a forked child does not inherit.
class Mapping {
 public:
  // With a closed `file`, the memory is private to this process.
  Mapping(const Descriptor& file, std::size_t bytes);
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;
  ~Mapping();

  std::byte* base() const { return base_; }

 private:
  std::byte* base_;
  std::size_t bytes_;
};

class Segment {
 public:
  struct Shape {
    int ranks = 1;
    std::size_t slot_capacity = 0;  // A multiple of the cache line.

    static Shape for_ranks(int ranks);
    // The smallest shape in which every collective can send each rank a cache line per step.
    static Shape smallest(int ranks) { return {ranks, kCacheLine * ranks}; }
  };

  struct Header {
    alignas(kCacheLine) Futex step_begun;
    Futex step_complete;
    // The union of the ranks' affinity masks.
    alignas(kCacheLine) std::array<std::atomic<std::uint64_t>, 128> cpus;
  };

  // Written by one rank only. Its data follows directly, so a short message that starts in `note`
  // arrives in the same cache line as the stamp that announces it.
  struct alignas(kCacheLine) SlotHead {
    std::atomic<std::uint32_t> stamp;
    std::atomic<std::int32_t> cpu;  // The CPU on which it was posted.
    alignas(8) std::array<std::byte, kCacheLine - 8> note;
  };

  static Descriptor create_file(Shape shape);

  Segment(const Descriptor& file, Shape shape);
  // A segment that is private to this process, for ranks that run as threads.
  explicit Segment(Shape shape);

  const Shape& shape() const { return shape_; }
  Header& header() const { return *reinterpret_cast<Header*>(mapping_.base()); }
  std::byte* slot(int rank, std::uint32_t step) const {
    // The heads of different ranks lie at different places of a page, and so in different cache
    // sets.
    return first_slot_ + rank * rank_bytes_ + rank % kStaggered * kCacheLine +
           step % 2 * slot_bytes(shape_);
  }
  // A page lies on the NUMA node of the thread that touches it first. Peers poll a rank's slot
  // heads before it has written them, so each rank calls this before its peers start.
  void place_slots(int rank) const;

  void add_cpus(const std::vector<int>& cpus) const;
  int count_cpus() const;

 private:
  static constexpr int kStaggered = 32;

  static std::size_t slot_bytes(Shape shape) { return sizeof(SlotHead) + shape.slot_capacity; }
  // No page has slots of two ranks.
  static std::size_t rank_bytes(Shape shape) {
    return whole_pages(kStaggered * kCacheLine + 2 * slot_bytes(shape));
  }
  static std::size_t total_bytes(Shape shape);

  Shape shape_;
  Mapping mapping_;
  std::byte* first_slot_;
  std::size_t rank_bytes_;
};

}  // namespace hvd
