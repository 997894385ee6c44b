#include "backends/gpu/launch_order.h"

#include <algorithm>
#include <chrono>
#include <utility>

#include "common/variables.h"

namespace hvd {
namespace {

// Most rounds wait only for a peer that is a little behind.
constexpr std::chrono::milliseconds kReservationWait{250};

}  // namespace

LaunchOrder::Turn::Turn(LaunchOrder& order, int owner) : order_(&order), owner_(owner) {
  std::unique_lock lock(order.mutex_);
  order.has_met_a_reservation_ |= order.is_reserved_;
  if (!order.changed_.wait_for(lock, kReservationWait, [&] { return !order.is_reserved_; })) return;
  time_ = order.latest_ = (((order.latest_ / kMaxRanks) + 1) * kMaxRanks) + order.rank_;
  order.times_.insert(time_);
}

LaunchOrder::Turn::~Turn() {
  const std::scoped_lock lock(order_->mutex_);
  order_->times_.erase(time_);
  order_->changed_.notify_all();
}

bool LaunchOrder::Turn::await(std::uint64_t latest_proposal) {
  std::unique_lock lock(order_->mutex_);
  order_->times_.erase(std::exchange(time_, latest_proposal));
  order_->changed_.notify_all();
  if (time_ == kNoTurn) return false;
  order_->times_.insert(time_);
  order_->latest_ = std::max(order_->latest_, time_);
  order_->changed_.wait(lock, [this] { return *order_->times_.begin() == time_; });
  order_->last_owner_ = owner_;
  return true;
}

LaunchOrder::Reservation LaunchOrder::reserve(int owner) {
  const std::scoped_lock lock(mutex_);
  if (has_met_a_reservation_ || last_owner_ != owner || !times_.empty()) return nullptr;
  is_reserved_ = true;
  return {this, [this](void*) {
            const std::scoped_lock release(mutex_);
            is_reserved_ = false;
            changed_.notify_all();
          }};
}

}  // namespace hvd
