#include "runtime/negotiation/negotiator.h"

#include <fmt/core.h>

#include <algorithm>

#include "backends/reduce/neutral.h"
#include "common/error.h"

namespace hvd {

std::optional<std::uint32_t> DescriptionCache::look_up(std::string_view description) const {
  const auto known = by_description_.find(description);
  if (known == by_description_.end()) return std::nullopt;
  return known->second->id;
}

std::string_view DescriptionCache::at(std::uint32_t id) const {
  if (id >= by_id_.size()) {
    throw Error(ErrorKind::kProtocol, "a peer announced an operation that is not in the cache");
  }
  return by_id_[id]->description;
}

std::uint32_t DescriptionCache::remember(std::string_view description, std::uint32_t guess) {
  if (capacity_ == 0) return 0;
  if (const auto id = find(description, guess)) {
    oldest_first_.splice(oldest_first_.end(), oldest_first_, by_id_[*id]);
    return *id;
  }
  if (by_id_.size() < capacity_) {
    oldest_first_.push_front({.id = static_cast<std::uint32_t>(by_id_.size())});
    by_id_.push_back(oldest_first_.begin());
  } else {
    by_description_.erase(oldest_first_.front().description);
  }
  const auto entry = oldest_first_.begin();
  entry->description = description;
  by_description_.emplace(entry->description, entry);
  oldest_first_.splice(oldest_first_.end(), oldest_first_, entry);
  return entry->id;
}

StandIn::StandIn(std::string encoded, std::uint64_t sequence)
    : operation_{
          .description = decode_description(encoded), .sequence = sequence, .is_stand_in = true} {
  operation_.encoded = std::move(encoded);
  for (const TensorType& tensor : operation_.description.tensors) {
    if (!operation_.description.is_on_gpu) {
      operation_.buffers.push_back({.bytes = tensor.bytes()});
      continue;
    }
    std::vector<std::byte>& bytes = memory_.emplace_back(tensor.bytes());
    fill_neutral(bytes, tensor.type, operation_.description.op);
    operation_.buffers.push_back({bytes.data(), bytes.data(), bytes.size()});
  }
}

namespace {

std::string key_of(std::string_view description, std::uint64_t sequence) {
  std::string key;
  WireWriter(key).number(sequence);
  return key.append(full_name_in(description));
}

}  // namespace

Negotiator::Negotiator(int rank, int size, std::size_t cache_capacity)
    : size_(size),
      cache_(cache_capacity),
      message_(message_header(rank)),
      header_bytes_(message_.size()) {}

std::string_view Negotiator::announce(std::span<Operation* const> operations, bool has_no_others) {
  announced_.clear();
  message_.erase(message_.begin() + static_cast<std::ptrdiff_t>(header_bytes_), message_.end());
  const bool is_alone = has_no_others && operations.size() == 1;
  for (Operation* operation : operations) {
    announced_.push_back(operation);
    announce_one(*operation, {.is_blocked_on = is_alone && operation->is_blocking,
                              .is_on_demand = operation->is_on_demand});
  }
  // Nothing is submitted after a join.
  is_joining_ = !announced_.empty() && announced_.back()->description.kind == Collective::kJoin;
  if (is_joining_) {
    own_join_ = announced_.back();
    announced_.pop_back();
    for (const Operation* operation : announced_) announce_one(*operation, {.precedes_join = true});
    for (const auto& [key, entry] : unmatched_) {
      if (entry.own != nullptr) announce_one(*entry.own, {.precedes_join = true});
    }
  }
  return message_;
}

void Negotiator::announce_one(const Operation& operation, Announcement flags) {
  flags.cached_id = cache_.find(operation.encoded, operation.cached_id);
  flags.description = operation.encoded;
  flags.sequence = operation.sequence;
  append_announcement(message_, flags);
}

const Decisions& Negotiator::conclude(std::span<const std::string_view> messages) {
  decisions_.agreed.clear();
  decisions_.refused.clear();
  if (!stand_ins_.empty()) stand_ins_.clear();
  decisions_.is_unanimous = !is_joining_ && is_unanimous(messages);
  if (decisions_.is_unanimous) {
    decisions_.agreed.swap(announced_);
  } else {
    decide(messages);
  }
  if (!on_demand_keys_.empty()) find_demands();
  // Update the cache only now, since the ids in this round's messages refer to its old contents.
  for (Operation* operation : decisions_.agreed) {
    operation->cached_id = cache_.remember(operation->encoded, operation->cached_id);
  }
  return decisions_;
}

void Negotiator::decide(std::span<const std::string_view> messages) {
  for (Operation* operation : announced_) {
    unmatched_[key_of(operation->encoded, operation->sequence)].own = operation;
  }
  for (const std::string_view message : messages) {
    for_each_announcement(message, std::bind_front(&Negotiator::count, this));
  }
  if (joined_.count() > 0) settle_with_joined_ranks();
  refuse_deadlock();
}

std::string_view Negotiator::description_in(const Announcement& announcement) const {
  return announcement.cached_id ? cache_.at(*announcement.cached_id) : announcement.description;
}

bool Negotiator::is_unanimous(std::span<const std::string_view> messages) const {
  const std::string_view own_body = std::string_view(message_).substr(header_bytes_);
  return std::all_of(messages.begin(), messages.end(),
                     [&](std::string_view message) { return common_body(message) == own_body; });
}

void Negotiator::count(const Announcement& announcement, const RankTally& senders) {
  const std::string_view description = description_in(announcement);
  if (kind_in(description) == Collective::kJoin) {
    joined_.add(senders);
    last_to_join_ = senders.lowest();
    return;
  }
  std::string key = key_of(description, announcement.sequence);
  if (announcement.precedes_join) {
    // Count it later, since merging may have put it before the announcement that it refers to.
    announced_before_joining_.emplace_back(std::move(key), senders.count());
    return;
  }
  const auto position = unmatched_.try_emplace(std::move(key)).first;
  Entry& entry = position->second;
  entry.sequence = announcement.sequence;
  entry.ranks += senders.count();
  if (announcement.is_blocked_on) entry.blocked_ranks += senders.count();
  if (announcement.is_on_demand && !std::exchange(entry.is_on_demand, true)) {
    on_demand_keys_.push_back(position->first);
  }

  auto variant =
      std::find_if(entry.variants.begin(), entry.variants.end(),
                   [&](const Variant& known) { return known.description == description; });
  if (variant == entry.variants.end())
    variant = entry.variants.insert(variant, {std::string(description)});
  variant->ranks.add(senders);

  if (entry.ranks < size_) return;
  if (entry.ranks > size_ || entry.own == nullptr) {
    throw Error(ErrorKind::kProtocol, "a peer announced an operation twice");
  }
  settle(entry);
  unmatched_.erase(position);
}

// Decides an operation that every rank has either submitted, or skipped by joining.
void Negotiator::settle(Entry& entry) {
  if (entry.variants.size() > 1) {
    if (entry.own != nullptr) refuse(*entry.own, std::move(entry.variants));
    return;
  }
  const std::string& description = entry.variants.front().description;
  if (entry.ranks < size_) {
    const Collective kind = kind_in(description);
    if (kind != Collective::kAllreduce && kind != Collective::kBarrier) {
      if (entry.own == nullptr) return;
      entry.own->error.emplace(
          ErrorKind::kMismatch,
          fmt::format("{} of {} is not supported with Join: {} called join(), and can only stand "
                      "in for an allreduce or a barrier. Call join() on every rank first",
                      name_of(kind), entry.own->label(), joined_.describe()));
      decisions_.refused.push_back(entry.own);
      return;
    }
    if (entry.own == nullptr) {
      entry.own = &stand_ins_.emplace_back(description, entry.sequence).operation();
    }
    entry.own->has_stand_ins = true;
  }
  decisions_.agreed.push_back(entry.own);
}

void Negotiator::settle_with_joined_ranks() {
  for (const auto& [key, ranks] : std::exchange(announced_before_joining_, {})) {
    if (const auto found = unmatched_.find(key); found != unmatched_.end()) {
      found->second.joined_ranks += ranks;
    }
  }
  std::vector<std::string> due;
  for (const auto& [key, entry] : unmatched_) {
    if (entry.ranks - entry.joined_ranks + joined_.count() == size_) due.push_back(key);
  }
  std::ranges::sort(due);  // The table's own order differs between ranks.
  for (const std::string& key : due) settle(unmatched_.extract(key).mapped());

  if (joined_.count() < size_) return;
  if (own_join_ == nullptr) throw Error(ErrorKind::kProtocol, "a peer joined twice");
  if (own_join_->found_rank != nullptr) *own_join_->found_rank = last_to_join_;
  decisions_.agreed.push_back(std::exchange(own_join_, nullptr));
  joined_ = {};
}

// Detects ranks that are all blocked in different kinds of operation with the same name. Bindings
// put each kind in its own scope, so those would never match.
void Negotiator::refuse_deadlock() {
  if (std::cmp_greater(unmatched_.size(), size_)) return;
  int blocked_ranks = 0;
  for (const auto& [key, entry] : unmatched_) {
    if (entry.blocked_ranks < entry.ranks || entry.sequence != 0) return;
    blocked_ranks += entry.blocked_ranks;
  }
  if (blocked_ranks != size_) return;

  std::vector<Variant> variants;
  std::optional<std::string> name;
  Operation* own = nullptr;
  for (const auto& [key, entry] : unmatched_) {
    std::string this_name = decode_description(entry.variants.front().description).name;
    if (name && name != this_name) return;
    name = std::move(this_name);
    variants.insert(variants.end(), entry.variants.begin(), entry.variants.end());
    if (entry.own != nullptr) own = entry.own;
  }
  if (own == nullptr) throw Error(ErrorKind::kProtocol, "a peer is blocked on two operations");
  refuse(*own, std::move(variants));
  unmatched_.clear();
}

void Negotiator::find_demands() {
  decisions_.demands.clear();
  std::erase_if(on_demand_keys_, [this](const std::string& key) {
    const auto found = unmatched_.find(key);
    return found == unmatched_.end() || !found->second.is_on_demand || found->second.own != nullptr;
  });
  for (const std::string& key : on_demand_keys_) {
    const Variant& demanded = unmatched_.at(key).variants.front();
    Demand& demand = decisions_.demands.emplace_back(
        Demand{decode_description(demanded.description).name, demanded.ranks});
    for (const auto& [own_key, entry] : unmatched_) {
      if (entry.own != nullptr && !entry.variants.front().ranks.includes(demanded.ranks)) {
        demand.blocked.push_back(entry.own);
      }
    }
  }
}

void Negotiator::refuse(Operation& operation, std::vector<Variant> variants) {
  operation.error.emplace(ErrorKind::kMismatch,
                          explain_mismatch(std::move(variants), operation.sequence));
  decisions_.refused.push_back(&operation);
}

}  // namespace hvd
