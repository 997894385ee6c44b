#include "rendezvous/roster.h"

#include <fmt/core.h>

#include <utility>

#include "common/error.h"
#include "common/rank_tally.h"
#include "common/variables.h"

namespace hvd {

Roster::Roster(std::vector<int> workers, Outlets outlets, std::uint64_t first_generation)
    : workers_(std::move(workers)),
      outlets_(std::move(outlets)),
      next_generation_(first_generation) {
  for (int rank = 0; rank < size(); ++rank) rank_of_worker_[workers_[rank]] = rank;
}

void Roster::receive(ConnectionId from, const RankMessage& message) {
  if (const auto rank = member_at(from)) {
    generation_->serve(*rank, message);
  } else if (const auto* join = std::get_if<Join>(&message)) {
    apply(from, *join);
  } else if (const auto* timeout = std::get_if<TimeOut>(&message)) {
    if (applicants_.empty()) return;
    refuse_applicants(
        fmt::format("timed out after {} s waiting for {} to call init. To wait longer, raise or "
                    "drop --start-timeout or {}",
                    timeout->seconds, describe_missing(), variables::kStartTimeout));
  } else if (std::holds_alternative<Leave>(message)) {
    withdraw(from);
    outlets_.send(from, Farewell{});
  } else if (std::holds_alternative<ReportFailure>(message)) {
    // It has given up. If it were welcomed now, its Leave would look like a clean departure.
    withdraw(from);
  } else if (!std::holds_alternative<Heartbeat>(message)) {
    throw Error(ErrorKind::kProtocol, "it used the store before it had joined");
  }
}

void Roster::advance(Clock::duration elapsed) {
  if (generation_) generation_->advance(elapsed);
  if (applicants_.empty()) {
    applicants_waited_ = {};
    return;
  }
  const Clock::duration before = std::exchange(applicants_waited_, applicants_waited_ + elapsed);
  const std::chrono::seconds period(applicants_.begin()->second.join.limits.stall_warning_seconds);
  if (period.count() == 0 || before / period == applicants_waited_ / period) return;
  outlets_.tell(
      news::Notice{LogLevel::kWarning,
                   fmt::format("Still waiting, after {} seconds, for {} to call init.",
                               applicants_waited_ / period * period.count(), describe_missing())});
}

bool Roster::connection_lost(ConnectionId connection) {
  if (const auto rank = member_at(connection)) return generation_->connection_lost(*rank);
  withdraw(connection);
  return false;
}

void Roster::blame_vanished() {
  if (generation_) generation_->blame_vanished();
}

void Roster::rank_exited(int worker, const std::string& host, const std::string& how) {
  const auto found = rank_of_worker_.find(worker);
  if (found == rank_of_worker_.end()) return;
  const int rank = found->second;
  if (!first_exit_) {
    first_exit_ = fmt::format("{} {}, so the job cannot form", describe_rank(rank, host), how);
  }
  refuse_applicants(*first_exit_);
  if (generation_) generation_->rank_lost(rank, Fault::kGone, how);
}

void Roster::connection_silent(ConnectionId connection, const std::string& how) {
  if (const auto rank = member_at(connection)) {
    generation_->rank_lost(*rank, Fault::kSilence, how);
  } else if (const auto claim = claimed_rank_.find(connection); claim != claimed_rank_.end()) {
    const Applicant& applicant = applicants_.at(claim->second);
    rank_exited(applicant.worker, std::string(applicant.join.host), how);
  }
}

void Roster::broadcast(const ServerMessage& message) {
  if (generation_) generation_->broadcast(message);
}

std::optional<int> Roster::worker_at(ConnectionId connection) const {
  if (const auto rank = member_at(connection)) return workers_[*rank];
  const auto claim = claimed_rank_.find(connection);
  return claim == claimed_rank_.end() ? std::nullopt : std::optional(workers_[claim->second]);
}

std::optional<ConnectionId> Roster::connection_of(int worker) const {
  const auto found = rank_of_worker_.find(worker);
  if (found == rank_of_worker_.end()) return std::nullopt;
  if (const auto applicant = applicants_.find(found->second); applicant != applicants_.end()) {
    return applicant->second.connection;
  }
  return generation_ ? generation_->connection_of(found->second) : std::nullopt;
}

bool Roster::awaits(int worker) const {
  const auto found = rank_of_worker_.find(worker);
  return found != rank_of_worker_.end() && !applicants_.empty() &&
         !applicants_.contains(found->second);
}

std::optional<int> Roster::first_to_leave() const {
  return generation_ ? generation_->first_to_leave() : std::nullopt;
}

void Roster::add_to(Survey& survey) const {
  if (generation_) generation_->add_to(survey);
  for (const auto& [rank, applicant] : applicants_) survey.workers[applicant.worker] = {};
}

std::optional<int> Roster::member_at(ConnectionId connection) const {
  return generation_ ? generation_->rank_of(connection) : std::nullopt;
}

void Roster::apply(ConnectionId from, const Join& join) {
  if (claimed_rank_.contains(from)) throw Error(ErrorKind::kProtocol, "it joined twice");
  if (const auto objection = objection_to(join)) {
    outlets_.send(from, JobFailed{*objection});
    return;
  }
  const Applicant applicant{from, workers_[join.rank], join};
  if (first_exit_) return refuse(applicant, *first_exit_);
  if (generation_) generation_->note_return(join.rank);
  applicants_.emplace(join.rank, applicant);
  claimed_rank_.emplace(from, join.rank);
  if (std::cmp_equal(applicants_.size(), size())) form_generation();
}

std::optional<std::string> Roster::objection_to(const Join& join) const {
  if (join.size != size() || join.rank >= size()) {
    return fmt::format(
        "this process claims to be rank {} of {}, but the job has {} ranks; check that nothing "
        "changes HOROVOD_RANK or HOROVOD_SIZE",
        join.rank, join.size, size());
  }
  if (connection_of(workers_[join.rank])) return refusal_of_twin(join.rank);
  return std::nullopt;
}

void Roster::form_generation() {
  const Join& first = applicants_.at(0).join;
  for (const auto& [rank, applicant] : applicants_) {
    if (applicant.join.shared_settings == first.shared_settings) continue;
    refuse_applicants(
        fmt::format("these settings must be the same on every rank: rank 0 has {}, "
                    "but rank {} has {}",
                    first.shared_settings, rank, applicant.join.shared_settings));
    return;
  }
  generation_.emplace(next_generation_++, take_applicants(), outlets_);
}

std::string Roster::describe_missing() const {
  RankTally missing;
  for (int rank = 0; rank < size(); ++rank) {
    if (!applicants_.contains(rank)) missing.add(RankTally(rank));
  }
  return missing.describe();
}

void Roster::refuse_applicants(const std::string& cause) {
  const std::vector<Applicant> refused = take_applicants();
  for (const Applicant& applicant : refused) refuse(applicant, cause);
  if (!refused.empty() && !first_exit_) outlets_.tell(news::Failed{Fault::kReported, cause});
}

void Roster::refuse(const Applicant& applicant, const std::string& cause) const {
  outlets_.send(applicant.connection, JobFailed{cause});
  outlets_.tell(news::Interrupted{applicant.worker, "init"});
}

std::vector<Applicant> Roster::take_applicants() {
  claimed_rank_.clear();
  applicants_waited_ = {};
  std::vector<Applicant> taken;
  for (auto& [rank, applicant] : std::exchange(applicants_, {}))
    taken.push_back(std::move(applicant));
  return taken;
}

void Roster::withdraw(ConnectionId connection) {
  if (const auto claim = claimed_rank_.extract(connection)) applicants_.erase(claim.mapped());
}

}  // namespace hvd
