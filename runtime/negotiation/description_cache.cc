#include "runtime/negotiation/description_cache.h"

#include "common/error.h"

namespace hvd {

std::optional<std::uint32_t> DescriptionCache::find(std::string_view description) const {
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

void DescriptionCache::remember(std::string_view description) {
  if (capacity_ == 0) return;
  if (const auto known = by_description_.find(description); known != by_description_.end()) {
    oldest_first_.splice(oldest_first_.end(), oldest_first_, known->second);
    return;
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
}

}  // namespace hvd
