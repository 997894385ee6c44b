#include "rendezvous/rendezvous.h"

#include <fmt/core.h>

#include <utility>

#include "common/error.h"
#include "common/rank_tally.h"
#include "common/variables.h"

namespace hvd {

Rendezvous::Rendezvous(std::vector<int> workers, RendezvousCallbacks callbacks,
                       std::uint64_t first_generation)
    : workers_(std::move(workers)),
      callbacks_(std::move(callbacks)),
      next_generation_(first_generation) {
  for (int rank = 0; rank < size(); ++rank) rank_of_worker_[workers_[rank]] = rank;
}

void Rendezvous::receive(ConnectionId from, const RankMessage& message) {
  if (const auto rank = member_at(from)) {
    generation_->serve(*rank, message);
  } else if (const auto* join = std::get_if<Join>(&message)) {
    apply(from, *join);
  } else if (const auto* timeout = std::get_if<TimeOut>(&message)) {
    if (joiners_.empty()) return;
    refuse_joiners(
        fmt::format("timed out after {} s waiting for {} to call init. To wait longer, raise or "
                    "drop --start-timeout or {}",
                    timeout->seconds, describe_missing(), variables::kStartTimeout));
  } else if (std::holds_alternative<Leave>(message)) {
    withdraw(from);
    callbacks_.send(from, LeaveAck{});
  } else if (std::holds_alternative<ReportFailure>(message)) {
    // It has given up. If it were welcomed now, its Leave would look like a clean departure.
    withdraw(from);
  } else if (!std::holds_alternative<Heartbeat>(message) &&
             !std::holds_alternative<Stacks>(message)) {
    throw Error(ErrorKind::kProtocol, "it used the store before it had joined");
  }
}

void Rendezvous::advance(Clock::duration elapsed, bool has_bystanders) {
  if (generation_) generation_->advance(elapsed, has_bystanders);
  if (joiners_.empty()) {
    joiners_waited_ = {};
    return;
  }
  const Clock::duration before = std::exchange(joiners_waited_, joiners_waited_ + elapsed);
  const std::chrono::seconds period(joiners_.begin()->second.join.limits.stall_warning_seconds);
  if (period.count() == 0 || before / period == joiners_waited_ / period) return;
  callbacks_.report(server_event::Notice{
      LogLevel::kWarning,
      fmt::format("Still waiting, after {} seconds, for {} to call init.",
                  joiners_waited_ / period * period.count(), describe_missing())});
}

bool Rendezvous::connection_lost(ConnectionId connection) {
  if (const auto rank = member_at(connection)) return generation_->connection_lost(*rank);
  withdraw(connection);
  return false;
}

void Rendezvous::blame_vanished() {
  if (generation_) generation_->blame_vanished();
}

void Rendezvous::rank_exited(int worker, const std::string& host, const std::string& how) {
  const auto found = rank_of_worker_.find(worker);
  if (found == rank_of_worker_.end()) return;
  const int rank = found->second;
  if (!first_exit_) {
    first_exit_ = fmt::format("{} {}, so the job cannot form", describe_rank(rank, host), how);
  }
  refuse_joiners(*first_exit_);
  if (generation_) generation_->rank_lost(rank, Fault::kGone, how);
}

void Rendezvous::connection_silent(ConnectionId connection, const std::string& how) {
  if (const auto rank = member_at(connection)) {
    generation_->rank_lost(*rank, Fault::kSilence, how);
  } else if (const auto claim = claimed_rank_.find(connection); claim != claimed_rank_.end()) {
    const JoiningWorker& joiner = joiners_.at(claim->second);
    rank_exited(joiner.worker, std::string(joiner.join.host), how);
  }
}

void Rendezvous::broadcast(const ServerMessage& message) {
  if (generation_) generation_->broadcast(message);
}

std::optional<int> Rendezvous::worker_at(ConnectionId connection) const {
  if (const auto rank = member_at(connection)) return workers_[*rank];
  const auto claim = claimed_rank_.find(connection);
  return claim == claimed_rank_.end() ? std::nullopt : std::optional(workers_[claim->second]);
}

std::optional<ConnectionId> Rendezvous::connection_of(int worker) const {
  const auto found = rank_of_worker_.find(worker);
  if (found == rank_of_worker_.end()) return std::nullopt;
  if (const auto joiner = joiners_.find(found->second); joiner != joiners_.end()) {
    return joiner->second.connection;
  }
  return generation_ ? generation_->connection_of(found->second) : std::nullopt;
}

bool Rendezvous::awaits(int worker) const {
  const auto found = rank_of_worker_.find(worker);
  return found != rank_of_worker_.end() && !joiners_.empty() && !joiners_.contains(found->second);
}

std::optional<int> Rendezvous::first_to_leave() const {
  return generation_ ? generation_->first_to_leave() : std::nullopt;
}

void Rendezvous::add_to(WorkerStates& worker_states) const {
  if (generation_) generation_->add_to(worker_states);
  for (const auto& [rank, joiner] : joiners_) worker_states.workers[joiner.worker] = {};
}

std::optional<int> Rendezvous::member_at(ConnectionId connection) const {
  return generation_ ? generation_->rank_of(connection) : std::nullopt;
}

void Rendezvous::apply(ConnectionId from, const Join& join) {
  if (claimed_rank_.contains(from)) throw Error(ErrorKind::kProtocol, "it joined twice");
  if (const auto objection = objection_to(join)) {
    callbacks_.send(from, JobFailed{*objection});
    return;
  }
  const JoiningWorker joiner{from, workers_[join.rank], join};
  if (first_exit_) return refuse(joiner, *first_exit_);
  if (generation_) generation_->note_return(join.rank);
  joiners_.emplace(join.rank, joiner);
  claimed_rank_.emplace(from, join.rank);
  if (std::cmp_equal(joiners_.size(), size())) form_generation();
}

std::optional<std::string> Rendezvous::objection_to(const Join& join) const {
  if (join.size != size() || join.rank >= size()) {
    return fmt::format(
        "this process claims to be rank {} of {}, but the job has {} ranks; check that nothing "
        "changes HOROVOD_RANK or HOROVOD_SIZE",
        join.rank, join.size, size());
  }
  if (connection_of(workers_[join.rank])) return duplicate_rank_error(join.rank);
  return std::nullopt;
}

void Rendezvous::form_generation() {
  const Join& first = joiners_.at(0).join;
  for (const auto& [rank, joiner] : joiners_) {
    if (joiner.join.shared_settings == first.shared_settings) continue;
    refuse_joiners(
        fmt::format("these settings must be the same on every rank: rank 0 has {}, "
                    "but rank {} has {}",
                    first.shared_settings, rank, joiner.join.shared_settings));
    return;
  }
  generation_.emplace(next_generation_++, take_joiners(), callbacks_);
}

std::string Rendezvous::describe_missing() const {
  RankTally missing;
  for (int rank = 0; rank < size(); ++rank) {
    if (!joiners_.contains(rank)) missing.add(RankTally(rank));
  }
  return missing.describe();
}

void Rendezvous::refuse_joiners(const std::string& cause) {
  const std::vector<JoiningWorker> refused = take_joiners();
  for (const JoiningWorker& joiner : refused) refuse(joiner, cause);
  if (!refused.empty() && !first_exit_)
    callbacks_.report(server_event::Failed{Fault::kReported, cause});
}

void Rendezvous::refuse(const JoiningWorker& joiner, const std::string& cause) const {
  callbacks_.send(joiner.connection, JobFailed{cause});
  callbacks_.report(server_event::Interrupted{joiner.worker, "init"});
}

std::vector<JoiningWorker> Rendezvous::take_joiners() {
  claimed_rank_.clear();
  joiners_waited_ = {};
  std::vector<JoiningWorker> taken;
  for (auto& [rank, joiner] : std::exchange(joiners_, {})) taken.push_back(std::move(joiner));
  return taken;
}

void Rendezvous::withdraw(ConnectionId connection) {
  if (const auto claim = claimed_rank_.extract(connection)) joiners_.erase(claim.mapped());
}

}  // namespace hvd
