// Decides which operations every rank has submitted. It is a state machine without I/O.
//
// In each round every rank announces its new operations, and receives the announcements of all
// ranks. So all ranks keep the same table of unmatched operations and the same cache, and make the
// same decisions in the same order, without a coordinator.
//
// A rank in join() counts as having submitted whatever the others submit, until all have joined.
#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <list>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <utility>
#include <vector>

#include "runtime/negotiation/mismatch.h"
#include "runtime/negotiation/operation.h"
#include "runtime/negotiation/round_message.h"

namespace hvd {

// Short ids for recently agreed descriptions. Ranks that make the same calls get the same ids.
class DescriptionCache {
 public:
  explicit DescriptionCache(std::size_t capacity) : capacity_(capacity) {}
  DescriptionCache(const DescriptionCache&) = delete;
  DescriptionCache& operator=(const DescriptionCache&) = delete;

  // If `guess` is the description's id, this and remember() need no look-up.
  std::optional<std::uint32_t> find(std::string_view description, std::uint32_t guess = 0) const {
    const bool is_right = guess < by_id_.size() && by_id_[guess]->description == description;
    return is_right ? guess : look_up(description);
  }
  // Throws an Error of kind kProtocol for an id that is not in use.
  std::string_view at(std::uint32_t id) const;

  // Returns the description's id. When the cache is full, a new one takes the id of the least
  // recently used.
  std::uint32_t remember(std::string_view description, std::uint32_t guess = 0);

 private:
  struct Entry {
    std::uint32_t id;
    std::string description;
  };
  using Entries = std::list<Entry>;

  std::optional<std::uint32_t> look_up(std::string_view description) const;

  std::size_t capacity_;
  Entries oldest_first_;
  std::vector<Entries::iterator> by_id_;
  std::unordered_map<std::string_view, Entries::iterator> by_description_;
};

// The input that a rank in join() contributes to the other ranks' allreduce: the neutral element.
// On the CPU its buffers are null, and the executor generates their contents window by window.
class StandIn {
 public:
  StandIn(std::string encoded, std::uint64_t sequence);

  Operation& operation() { return operation_; }

 private:
  Operation operation_;
  std::vector<std::vector<std::byte>> memory_;
};

// Other ranks wait for an on-demand operation that we have not started.
struct Demand {
  std::string name;
  RankTally ranks;
  std::vector<const Operation*> blocked;  // Our own operations that wait for one of these ranks.
};

struct Decisions {
  std::vector<Operation*> agreed;
  std::vector<Operation*> refused;  // Each has its error set.
  std::vector<Demand> demands;      // All demands that are open after this round.
  // Every rank announced exactly the agreed operations, in this very round.
  bool is_unanimous = false;
};

class Negotiator {
 public:
  // `rank` is our rank in the job, used only for messages. `size` is the size of the process set.
  Negotiator(int rank, int size, std::size_t cache_capacity);

  // Begins a round, and returns our message. `has_no_others` says that this rank has no other
  // pending operations.
  std::string_view announce(std::span<Operation* const> operations, bool has_no_others);

  // Ends the round, given the messages of all ranks, merged or not. The result is valid until the
  // next round.
  const Decisions& conclude(std::span<const std::string_view> messages);

  // Whether any rank has announced an operation that others have not.
  bool has_unmatched() const { return !unmatched_.empty() || joined_.count() > 0; }

  // The encoded description of an announcement in the current round, looked up in the cache if
  // needed.
  std::string_view description_in(const Announcement& announcement) const;

 private:
  struct Entry {
    std::vector<Variant> variants;
    std::uint64_t sequence = 0;
    int ranks = 0;
    int blocked_ranks = 0;
    int joined_ranks = 0;  // How many of `ranks` have joined since.
    bool is_on_demand = false;
    Operation* own = nullptr;
  };

  void decide(std::span<const std::string_view> messages);
  bool is_unanimous(std::span<const std::string_view> messages) const;
  void count(const Announcement& announcement, const RankTally& senders);
  void announce_one(const Operation& operation, Announcement flags);
  void settle(Entry& entry);
  void settle_with_joined_ranks();
  void refuse_deadlock();
  void find_demands();
  void refuse(Operation& operation, std::vector<Variant> variants);

  int size_;
  DescriptionCache cache_;
  std::unordered_map<std::string, Entry> unmatched_;
  std::vector<std::string> on_demand_keys_;
  RankTally joined_;
  int last_to_join_ = 0;
  Operation* own_join_ = nullptr;

  // The current round.
  std::string message_;
  std::size_t header_bytes_;
  std::vector<Operation*> announced_;
  bool is_joining_ = false;
  // Each is an operation's key, and the number of ranks.
  std::vector<std::pair<std::string, int>> announced_before_joining_;
  std::deque<StandIn> stand_ins_;
  Decisions decisions_;
};

}  // namespace hvd
