// Fuzzes negotiation: an honest rank 0 of three, whose two peers say anything.
//
//   input = flags, round...      round = what rank 0 submits, piece (message), piece (message)
#include <deque>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "runtime/negotiation/negotiator.h"
#include "target.h"

namespace hvd::fuzz {
namespace {

constexpr ErrorKind kRefusal = ErrorKind::kProtocol;

// A joined rank must allocate the tensors that its peers describe, but the fuzzer has too little
// memory for large ones.
bool is_large(const Description& description) {
  for (const TensorType& tensor : description.tensors) {
    double elements = 1;
    for (const std::int64_t extent : tensor.shape) elements *= static_cast<double>(extent);
    if (elements > 4096) return true;
  }
  return false;
}

// Returns false if the description is valid but too large to allocate.
bool try_description(std::string_view bytes) {
  const auto description = unless_refused(kRefusal, [&] { return decode_description(bytes); });
  if (!description) return true;
  require(kind_in(bytes) == description->kind, "the kind is found without decoding");
  const std::string encoded = encode(*description);
  require(encode(decode_description(encoded)) == encoded, "a description survives a round trip");
  return !is_large(*description);
}

// How many ranks made each announcement.
using WorkerGroups = std::map<std::string, std::int64_t>;

WorkerGroups group_workers(const std::vector<std::string_view>& messages) {
  WorkerGroups groups;
  for (const std::string_view message : messages) {
    for_each_announcement(message, [&](const Announcement& announcement, const RankTally& senders) {
      std::string bytes;
      append_announcement(bytes, announcement);
      groups[bytes] += senders.count();
    });
  }
  return groups;
}

void try_merging(std::string_view lower, std::string_view upper) {
  const auto merged = unless_refused(kRefusal, [&] { return merge_messages(lower, upper); });
  const auto before = unless_refused(kRefusal, [&] { return group_workers({lower, upper}); });
  if (!before) return;
  require(merged.has_value(), "messages that can be read can be merged");
  // The merged counts may exceed the largest number of ranks that a job can have.
  const auto after = unless_refused(kRefusal, [&] { return group_workers({*merged}); });
  require(!after || after == before, "merging keeps every announcement and its count");
}

bool is_affordable(std::string_view message) {
  bool result = true;
  unless_refused(kRefusal, [&] {
    for_each_announcement(message, [&](const Announcement& announcement, const RankTally&) {
      if (!announcement.cached_id && !try_description(announcement.description)) result = false;
    });
    return true;
  });
  return result;
}

// A rank that follows the engine's rules: it never has a name pending twice, and submits nothing
// during a join.
class HonestRank {
 public:
  explicit HonestRank(std::size_t cache_capacity) : negotiator_(0, 3, cache_capacity) {}

  // Each bit of `wishes` asks for something.
  std::string_view announce(std::uint8_t wishes) {
    const TensorType matrix{.shape = {2, 3}};
    const std::vector<Description> menu{
        {.name = "a", .kind = Collective::kAllreduce, .tensors = {matrix}},
        {.name = "b", .kind = Collective::kAllgather, .tensors = {matrix}},
        {.kind = Collective::kBarrier},
        {.kind = Collective::kJoin}};
    std::vector<Operation*> submitted;
    for (std::size_t item = 0; item < menu.size(); ++item) {
      if ((wishes >> item & 1) == 0 || !may_submit(menu[item])) continue;
      Operation& operation = operations_.emplace_back();
      operation.description = menu[item];
      operation.encoded = encode(menu[item]);
      operation.is_blocking = (wishes & 16) != 0;
      if (menu[item].name.empty()) operation.sequence = ++unnamed_;
      pending_.insert(&operation);
      submitted.push_back(&operation);
    }
    return negotiator_.announce(submitted, submitted.size() == pending_.size());
  }

  // Returns false if the rank has detected an invalid message from a peer, which ends the job.
  bool conclude(const std::vector<std::string_view>& messages) {
    const auto decisions = unless_refused(kRefusal, [&] { return negotiator_.conclude(messages); });
    if (!decisions) return false;
    for (Operation* operation : decisions->agreed) {
      require(operation != nullptr && !operation->error, "what is agreed has no error");
      require(operation->is_stand_in || pending_.erase(operation) == 1, "it was pending");
    }
    for (Operation* operation : decisions->refused) {
      require(pending_.erase(operation) == 1, "what is refused was pending");
      require(operation->error && operation->error->kind() == ErrorKind::kMismatch,
              "what is refused has a mismatch");
    }
    return true;
  }

 private:
  bool may_submit(const Description& wish) const {
    for (const Operation* operation : pending_) {
      if (operation->description.kind == Collective::kJoin) return false;
      if (!wish.name.empty() && operation->description.name == wish.name) return false;
    }
    return true;
  }

  Negotiator negotiator_;
  std::deque<Operation> operations_;
  std::set<Operation*> pending_;
  std::uint64_t unnamed_ = 0;
};

}  // namespace

void try_input(std::string_view input) {
  Cutter cutter(input);
  const std::uint8_t flags = cutter.byte();
  const bool merges = (flags & 4) != 0;
  HonestRank rank(flags & 3);
  while (!cutter.rest().empty()) {
    const std::string_view own = rank.announce(cutter.byte());
    const std::string_view second = cutter.piece();
    const std::string_view third = cutter.piece();
    try_merging(second, third);
    if (!is_affordable(second) || !is_affordable(third)) return;
    const auto merged = unless_refused(
        kRefusal, [&] { return merge_messages(merge_messages(own, second), third); });
    if (merges && !merged) return;
    const bool goes_on = merges ? rank.conclude({*merged}) : rank.conclude({own, second, third});
    if (!goes_on) return;
  }
}

}  // namespace hvd::fuzz
