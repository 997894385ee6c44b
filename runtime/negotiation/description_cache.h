// Short ids for recently agreed descriptions. Ranks that make the same calls get the same ids.
#pragma once

#include <cstddef>
#include <cstdint>
#include <list>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

namespace hvd {

class DescriptionCache {
 public:
  explicit DescriptionCache(std::size_t capacity) : capacity_(capacity) {}
  DescriptionCache(const DescriptionCache&) = delete;
  DescriptionCache& operator=(const DescriptionCache&) = delete;

  std::optional<std::uint32_t> find(std::string_view description) const;
  // Throws an Error of kind kProtocol for an id that is not in use.
  std::string_view at(std::uint32_t id) const;

  // When the cache is full, a new description takes the id of the least recently used one.
  void remember(std::string_view description);

 private:
  struct Entry {
    std::uint32_t id;
    std::string description;
  };
  using Entries = std::list<Entry>;

  std::size_t capacity_;
  Entries oldest_first_;
  std::vector<Entries::iterator> by_id_;
  std::unordered_map<std::string_view, Entries::iterator> by_description_;
};

}  // namespace hvd
