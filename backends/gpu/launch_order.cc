#include "backends/gpu/launch_order.h"

#include <algorithm>
#include <utility>

#include "common/variables.h"

namespace hvd {

LaunchOrder::Turn::Turn(LaunchOrder& order) : order_(&order) {
  const std::scoped_lock lock(order.mutex_);
  time_ = order.latest_ = (((order.latest_ / kMaxRanks) + 1) * kMaxRanks) + order.rank_;
  order.times_.insert(time_);
}

LaunchOrder::Turn::~Turn() {
  const std::scoped_lock lock(order_->mutex_);
  order_->times_.erase(time_);
  order_->changed_.notify_all();
}

void LaunchOrder::Turn::await(std::uint64_t latest_proposal) {
  std::unique_lock lock(order_->mutex_);
  order_->times_.erase(std::exchange(time_, latest_proposal));
  order_->times_.insert(time_);
  order_->latest_ = std::max(order_->latest_, time_);
  order_->changed_.notify_all();
  order_->changed_.wait(lock, [this] { return *order_->times_.begin() == time_; });
}

}  // namespace hvd
