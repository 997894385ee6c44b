#include "runtime/negotiation/negotiator.h"

#include <algorithm>
#include <optional>
#include <utility>

namespace hvd {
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
  announced_.assign(operations.begin(), operations.end());
  message_.resize(header_bytes_);
  const bool is_alone = has_no_others && operations.size() == 1;
  for (const Operation* operation : operations) {
    append_announcement(message_, {.cached_id = cache_.find(operation->encoded),
                                   .description = operation->encoded,
                                   .sequence = operation->sequence,
                                   .is_blocked_on = is_alone && operation->is_blocking});
  }
  return message_;
}

const Verdicts& Negotiator::conclude(std::span<const std::string_view> messages) {
  verdicts_.agreed.clear();
  verdicts_.refused.clear();
  verdicts_.is_unanimous = is_unanimous(messages);
  if (verdicts_.is_unanimous) {
    verdicts_.agreed.swap(announced_);
  } else {
    for (Operation* operation : announced_) {
      unmatched_[key_of(operation->encoded, operation->sequence)].own = operation;
    }
    for (const std::string_view message : messages) {
      for_each_announcement(message, std::bind_front(&Negotiator::count, this));
    }
    refuse_deadlock();
  }
  // Only now, since the ids in this round's messages refer to the cache as it was.
  for (const Operation* operation : verdicts_.agreed) cache_.remember(operation->encoded);
  return verdicts_;
}

bool Negotiator::is_unanimous(std::span<const std::string_view> messages) const {
  const std::string_view own_body = std::string_view(message_).substr(header_bytes_);
  return std::all_of(messages.begin(), messages.end(),
                     [&](std::string_view message) { return common_body(message) == own_body; });
}

void Negotiator::count(const Announcement& announcement, const RankTally& senders) {
  const std::string_view description =
      announcement.cached_id ? cache_.at(*announcement.cached_id) : announcement.description;
  const auto position = unmatched_.try_emplace(key_of(description, announcement.sequence)).first;
  Entry& entry = position->second;
  entry.sequence = announcement.sequence;
  entry.ranks += senders.count();
  if (announcement.is_blocked_on) entry.blocked_ranks += senders.count();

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
  if (entry.variants.size() == 1) {
    verdicts_.agreed.push_back(entry.own);
  } else {
    refuse(*entry.own, std::move(entry.variants));
  }
  unmatched_.erase(position);
}

// Bindings keep each kind of operation in a scope of its own. So ranks that call different kinds
// with one name never match, and if all of them are blocked in those calls, never will.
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

void Negotiator::refuse(Operation& operation, std::vector<Variant> variants) {
  operation.error.emplace(ErrorKind::kMismatch,
                          explain_mismatch(std::move(variants), operation.sequence));
  verdicts_.refused.push_back(&operation);
}

}  // namespace hvd
