#include "rendezvous/roster.h"

#include <fmt/core.h>

#include <utility>

#include "common/error.h"
#include "common/rank_tally.h"
#include "common/variables.h"

namespace hvd {

Roster::Roster(int size, Send send) : size_(size), send_(std::move(send)), store_(nullptr) {}

void Roster::receive(ConnectionId from, const RankMessage& message) {
  if (const auto member = rank_of_.find(from); member != rank_of_.end()) {
    serve(member->second, message);
  } else if (const auto* join = std::get_if<Join>(&message)) {
    apply(from, *join);
  } else if (const auto* timeout = std::get_if<TimeOut>(&message)) {
    name_the_missing(*timeout);
  } else if (std::holds_alternative<Leave>(message)) {
    withdraw(from);
    send_(from, Farewell{});
  } else if (std::holds_alternative<ReportFailure>(message)) {
    // It has given up. If it were welcomed now, its goodbye would pass for a clean departure.
    withdraw(from);
  } else {
    throw Error(ErrorKind::kProtocol, "it used the store before it had joined");
  }
}

bool Roster::connection_lost(ConnectionId connection) {
  const auto member = rank_of_.find(connection);
  if (member == rank_of_.end()) {
    withdraw(connection);
    return false;
  }
  const int rank = member->second;
  disconnect(rank);
  if (!has_ended_) first_to_leave_ = first_to_leave_.value_or(rank);
  if (vanished_) return false;
  vanished_ = rank;
  return true;
}

void Roster::blame_vanished() {
  if (!vanished_) return;
  fail(*vanished_, describe_rank(*vanished_, members_[*vanished_].host) +
                       " lost its connection to the job without shutting down");
}

void Roster::rank_exited(int rank, const std::string& host, const std::string& how) {
  const std::string cause = fmt::format("{} {}", describe_rank(rank, host), how);
  if (!first_exit_) first_exit_ = cause + ", so the job cannot form";
  refuse_applicants(*first_exit_);
  if (rank < 0 || std::cmp_greater_equal(rank, members_.size())) return;
  if (!members_[rank].said_goodbye) fail(rank, cause);
}

void Roster::apply(ConnectionId from, const Join& join) {
  if (claimed_rank_.contains(from)) throw Error(ErrorKind::kProtocol, "it joined twice");
  if (const auto objection = objection_to(join)) {
    send_(from, JobFailed{*objection});
    return;
  }
  // A rank that comes back for the next generation is not on its way out.
  if (first_to_leave_ == join.rank) first_to_leave_.reset();
  applicants_.emplace(join.rank, Applicant{from, join});
  claimed_rank_.emplace(from, join.rank);
  if (std::cmp_equal(applicants_.size(), size_)) form_generation();
}

std::optional<std::string> Roster::objection_to(const Join& join) const {
  if (first_exit_) return first_exit_;
  if (join.size != size_ || join.rank >= size_) {
    return fmt::format(
        "this process claims to be rank {} of {}, but the job has {} ranks; check that nothing "
        "changes HOROVOD_RANK or HOROVOD_SIZE",
        join.rank, join.size, size_);
  }
  if (applicants_.contains(join.rank) || (!members_.empty() && members_[join.rank].connection)) {
    return fmt::format(
        "another process is rank {} already; a child process inherits the HOROVOD_ variables of "
        "its rank, and must not call init",
        join.rank);
  }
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

  Welcome welcome{.generation = generations_formed_++};
  std::unordered_map<std::string, int> host_index;
  members_.clear();
  for (const auto& [rank, applicant] : take_applicants()) {
    const std::string& host = applicant.join.host;
    const auto [known, is_new] = host_index.emplace(host, static_cast<int>(host_index.size()));
    if (is_new) welcome.host_names.push_back(host);
    welcome.host_of_rank.push_back(known->second);
    members_.push_back({.host = host, .connection = applicant.connection});
    rank_of_[applicant.connection] = rank;
  }
  store_ = Store([this](int rank, const Value& value) {
    if (const auto connection = members_[rank].connection) send_(*connection, value);
  });
  first_to_leave_ = vanished_ = std::nullopt;
  has_ended_ = has_failed_ = false;
  progress_told_.clear();
  send_to_members(welcome);
}

void Roster::name_the_missing(const TimeOut& timeout) {
  if (applicants_.empty()) return;
  RankTally missing;
  for (int rank = 0; rank < size_; ++rank) {
    if (!applicants_.contains(rank)) missing.add(RankTally(rank));
  }
  refuse_applicants(
      fmt::format("timed out after {} s waiting for {} to call init. To wait longer, raise or "
                  "drop --start-timeout or {}",
                  timeout.seconds, missing.describe(), variables::kStartTimeout));
}

void Roster::refuse_applicants(const std::string& cause) {
  for (const auto& [rank, applicant] : take_applicants()) {
    send_(applicant.connection, JobFailed{cause});
  }
}

std::map<int, Roster::Applicant> Roster::take_applicants() {
  claimed_rank_.clear();
  return std::exchange(applicants_, {});
}

void Roster::withdraw(ConnectionId connection) {
  if (const auto claim = claimed_rank_.extract(connection)) applicants_.erase(claim.mapped());
}

void Roster::serve(int rank, const RankMessage& message) {
  if (const auto* put = std::get_if<Put>(&message)) {
    store_.put(*put);
  } else if (const auto* get = std::get_if<Get>(&message)) {
    store_.get(rank, *get);
  } else if (const auto* vote = std::get_if<Vote>(&message)) {
    store_.vote(rank, *vote);
  } else if (const auto* report = std::get_if<ReportFailure>(&message)) {
    fail(rank, fmt::format("{} {}", describe_rank(rank, members_[rank].host), report->cause));
  } else if (const auto* goodbye = std::get_if<Leave>(&message)) {
    leave(rank, *goodbye);
  } else if (std::holds_alternative<Join>(message)) {  // A TimeOut has crossed its Welcome.
    throw Error(ErrorKind::kProtocol, "it joined twice");
  }
}

void Roster::leave(int rank, const Leave& goodbye) {
  Member& member = members_[rank];
  const auto connection = member.connection;
  member.said_goodbye = true;
  disconnect(rank);
  if (!std::exchange(has_ended_, true)) first_to_leave_ = first_to_leave_.value_or(rank);
  if (!has_failed_ && progress_told_.insert(goodbye.progress).second) {
    send_to_members(PeerLeft{rank, goodbye.progress});
  }
  // Last, since a rank that hosts this server may exit as soon as it has the answer.
  if (connection) send_(*connection, Farewell{});
}

// A failure is passed on even after a clean departure: agreed batches may still be running.
void Roster::fail(int rank, const std::string& cause) {
  if (!std::exchange(has_ended_, true)) first_to_leave_ = first_to_leave_.value_or(rank);
  if (!std::exchange(has_failed_, true)) send_to_members(JobFailed{cause});
}

void Roster::disconnect(int rank) {
  if (const auto connection = std::exchange(members_[rank].connection, std::nullopt)) {
    rank_of_.erase(*connection);
  }
}

void Roster::send_to_members(const ServerMessage& message) {
  for (const Member& member : members_) {
    if (member.connection) send_(*member.connection, message);
  }
}

}  // namespace hvd
