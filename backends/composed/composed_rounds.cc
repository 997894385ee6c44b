#include "backends/composed/composed_rounds.h"

#include <utility>

#include "common/scope_exit.h"
#include "common/thread.h"

namespace hvd {
namespace {

std::exception_ptr attempt(const SideThread::Task& task) {
  try {
    task();
    return nullptr;
  } catch (const std::exception&) {
    return std::current_exception();
  }
}

}  // namespace

SideThread::~SideThread() {
  if (!thread_.joinable()) return;
  {
    const std::scoped_lock lock(mutex_);
    is_closing_ = true;
  }
  changed_.notify_all();
  thread_.join();
}

void SideThread::run_both(const Task& there, const Task& here) {
  if (!thread_.joinable()) thread_ = start_thread("hvd-side", [this] { serve(); });
  std::unique_lock lock(mutex_);
  task_ = &there;
  lock.unlock();
  changed_.notify_all();

  const std::exception_ptr thrown_here = attempt(here);
  lock.lock();
  changed_.wait(lock, [this] { return task_ == nullptr; });
  const std::exception_ptr thrown_there = std::exchange(thrown_, nullptr);
  if (thrown_here || thrown_there) std::rethrow_exception(thrown_here ? thrown_here : thrown_there);
}

void SideThread::serve() {
  ask_to_run_promptly();
  std::unique_lock lock(mutex_);
  while (true) {
    changed_.wait(lock, [this] { return task_ != nullptr || is_closing_; });
    if (is_closing_) return;
    lock.unlock();
    std::exception_ptr thrown = attempt(*task_);
    lock.lock();
    thrown_ = std::move(thrown);
    task_ = nullptr;
    changed_.notify_all();
  }
}

ComposedRounds::ComposedRounds(Rounds& within_host, Rounds* between_hosts, bool is_alone_on_host,
                               SideThread& side, MergeMessages merge)
    : within_(&within_host),
      between_(between_hosts),
      is_alone_(is_alone_on_host),
      side_(&side),
      merge_(std::move(merge)) {}

void ComposedRounds::begin(std::string_view message, const InlinePayload& payload,
                           bool peers_may_sleep) {
  stage_ = Stage::kGathering;
  peers_may_sleep_ = peers_may_sleep;
  reduction_ = payload.reduction;
  within_->begin(message, {payload.bytes, reduction_.without_postscale()}, peers_may_sleep);
}

const RoundResult* ComposedRounds::await_end(Deadline deadline) {
  while (!woken_.exchange(false)) {
    const Stage stage = stage_;
    if (advance(deadline)) return &result_;
    if (stage_ == stage && deadline.has_passed()) break;
  }
  return nullptr;
}

// Waits for the present stage, and begins the next. True when the round is over.
bool ComposedRounds::advance(Deadline deadline) {
  const RoundResult* ended =
      (stage_ == Stage::kExchanging ? between_ : within_)->await_end(deadline);
  if (ended == nullptr) return false;
  const std::vector<std::string_view>& messages = ended->messages;
  if (stage_ == Stage::kSharing) {
    const auto [payload, message] = RoundPacket::read(messages.front());
    result_.messages.assign(1, message);
    result_.payload = payload;
    return true;
  }
  if (stage_ == Stage::kGathering && between_ != nullptr) {
    // Other hosts hear of the round only now, but it could not have ended any sooner.
    std::string merged(messages.front());
    for (std::size_t next = 1; next < messages.size(); ++next) {
      merged = merge_(merged, messages[next]);
    }
    between_->begin(merged, {ended->payload, reduction_.without_prescale()}, peers_may_sleep_);
    stage_ = Stage::kExchanging;
  } else {
    std::string outcome;
    if (between_ != nullptr) RoundPacket{ended->payload, messages.front()}.append_to(outcome);
    within_->begin(outcome, {}, false);
    stage_ = Stage::kSharing;
  }
  return false;
}

bool ComposedRounds::await_peer(Deadline deadline) {
  while (!woken_.exchange(false)) {
    if (await_peer_once(deadline)) return true;
    if (deadline.has_passed()) break;
  }
  return false;
}

// A host's leader wakes the other ranks of the host by beginning the round.
bool ComposedRounds::await_peer_once(Deadline deadline) {
  if (between_ == nullptr) return within_->await_peer(deadline);
  if (is_alone_) return between_->await_peer(deadline);

  // Whichever wait ends first interrupts the other. Each side discards its own stale wake-ups, or
  // the two would keep waking each other.
  std::atomic<bool> is_over = false;
  std::atomic<bool> has_begun = false;
  const auto watch = [&](Rounds& watched, Rounds& other) {
    const ScopeExit end([&] {
      if (!is_over.exchange(true)) other.wake();
    });
    while (!is_over && !woken_) {
      if (watched.await_peer(deadline)) has_begun = true;
      if (has_begun || deadline.has_passed()) return;
    }
  };
  side_->run_both([&] { watch(*within_, *between_); }, [&] { watch(*between_, *within_); });
  return has_begun;
}

void ComposedRounds::wake() {
  woken_ = true;
  within_->wake();
  if (between_ != nullptr) between_->wake();
}

}  // namespace hvd
