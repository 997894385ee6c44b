// The operations that one rank has submitted to a process set, and that have not yet finished.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory_resource>
#include <string_view>
#include <unordered_set>
#include <vector>

#include "runtime/operation_log.h"

namespace hvd {

class PendingOperations {
 public:
  std::size_t size() const { return all_.size(); }
  bool empty() const { return all_.empty(); }
  bool has_unannounced() const { return !unannounced_.empty(); }
  bool has_notifying() const { return notifying_count_ > 0; }

  // Numbers an unnamed operation. Throws, and changes nothing, if the name is in use.
  void add(Operation& operation);

  // Replaces the contents of `operations`.
  void take_unannounced(std::vector<Operation*>& operations);

  // These two hand operations back to their owners.
  void finish(Operation& operation);
  void fail_all(const Error& error);

  // The oldest operation that a caller waits for, or else the oldest of all. Null if there is none.
  const Operation* foremost() const;
  QueueActivity survey() { return log_.survey(all_); }

 private:
  std::vector<Operation*> all_;
  std::vector<Operation*> unannounced_;
  std::pmr::unsynchronized_pool_resource memory_;
  std::pmr::unordered_set<std::string_view> names_{&memory_};
  std::uint64_t unnamed_count_ = 0;
  std::size_t notifying_count_ = 0;
  bool is_joining_ = false;
  OperationLog log_;
};

}  // namespace hvd
