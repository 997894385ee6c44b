#include "runtime/pending_operations.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

namespace hvd {
namespace {

// Reserves memory, so that the push_back that follows cannot throw.
void make_room(std::vector<Operation*>& operations) {
  if (operations.size() == operations.capacity()) operations.reserve(2 * operations.size() + 1);
}

}  // namespace

void PendingOperations::add(Operation& operation) {
  if (is_joining_) {
    throw Error(ErrorKind::kInvalidArgument,
                "this rank is in join(), and can start nothing until every rank has joined");
  }
  make_room(all_);
  make_room(unannounced_);
  encode(operation.description, operation.encoded);
  if (operation.description.kind == Collective::kJoin) {
    is_joining_ = true;
  } else if (operation.description.name.empty()) {
    operation.sequence = ++unnamed_count_;
  } else if (!names_.insert(full_name_in(operation.encoded)).second) {
    throw Error(ErrorKind::kInvalidArgument,
                fmt::format("{} has the same name as another tensor that is still in flight on "
                            "this rank; wait for that one first, or choose another name",
                            operation.label()));
  }
  log_.note_submitted(operation);
  if (operation.notify != nullptr) ++notifying_count_;
  operation.place = all_.size();
  all_.push_back(&operation);
  unannounced_.push_back(&operation);
}

void PendingOperations::take_unannounced(std::vector<Operation*>& operations) {
  operations.clear();
  operations.swap(unannounced_);
}

void PendingOperations::finish(Operation& operation) {
  if (operation.is_stand_in) return;
  if (operation.description.kind == Collective::kJoin) {
    is_joining_ = false;
    unnamed_count_ = 0;  // The ranks started different numbers of unnamed operations.
  }
  if (operation.sequence == 0) names_.erase(full_name_in(operation.encoded));
  if (operation.notify != nullptr) --notifying_count_;
  all_.back()->place = operation.place;
  all_[operation.place] = all_.back();
  all_.pop_back();
  if (!operation.error) log_.note_finished(operation);
  operation.mark_finished();
}

void PendingOperations::fail_all(const Error& error) {
  unannounced_.clear();
  while (!all_.empty()) {
    Operation& operation = *all_.back();
    if (!operation.error) operation.error = error;
    finish(operation);
  }
}

const Operation* PendingOperations::foremost() const {
  const auto order = [](const Operation* each) {
    return std::pair(!each->is_awaited, each->ticket);
  };
  return all_.empty() ? nullptr : *std::ranges::min_element(all_, {}, order);
}

}  // namespace hvd
