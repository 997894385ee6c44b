#include "rendezvous/rosters.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "common/error.h"

namespace hvd {

Rosters::Rosters(std::optional<int> size, Outlets outlets)
    : size_(size), outlets_(std::move(outlets)), lobby_(outlets_) {
  Workers everybody(size.value_or(0));
  std::iota(everybody.begin(), everybody.end(), 0);
  rosters_[{}] = std::make_shared<Roster>(std::move(everybody), outlets_);
}

void Rosters::receive(ConnectionId from, const RankMessage& message) {
  const auto* join = std::get_if<Join>(&message);
  if (const auto known = roster_of_.find(from); known != roster_of_.end()) {
    known->second->receive(from, message);
  } else if (join != nullptr && !lobby_.worker_at(from)) {
    admit(from, *join);
  } else {
    lobby_.receive(from, message);
  }
}

void Rosters::admit(ConnectionId from, const Join& join) {
  if (join.is_elastic == size_.has_value()) {
    return outlets_.send(from,
                         JobFailed{"this process and its launcher disagree on whether the job "
                                   "is elastic; check that nothing changes " +
                                   std::string(variables::kWorker)});
  }
  if (!size_) {
    if (connection_of(join.rank)) return outlets_.send(from, JobFailed{refusal_of_twin(join.rank)});
    return lobby_.receive(from, join);
  }
  if (std::ranges::any_of(join.members, [this](int worker) { return worker >= size_; })) {
    throw Error(ErrorKind::kProtocol, "it names ranks that were not launched");
  }
  const std::shared_ptr<Roster> roster = roster_of_[from] = roster_for(join.members);
  if (join.members.empty()) {
    last_subset_.erase(join.rank);
  } else if (std::cmp_less(join.rank, join.members.size())) {
    last_subset_[join.members[join.rank]] = roster;
  }
  roster->receive(from, join);
}

std::shared_ptr<Roster> Rosters::roster_for(const Workers& workers) {
  std::shared_ptr<Roster>& roster = rosters_[workers];
  if (roster) return roster;
  roster = std::make_shared<Roster>(workers, outlets_);
  for (const Exit& exit : exits_) roster->rank_exited(exit.worker, exit.host, exit.how);
  return roster;
}

void Rosters::advance(Clock::duration elapsed) {
  for (const auto& [workers, roster] : rosters_) roster->advance(elapsed);
}

bool Rosters::connection_lost(ConnectionId connection) {
  lobby_.withdraw(connection);
  const auto entry = roster_of_.extract(connection);
  return entry && entry.mapped()->connection_lost(connection);
}

void Rosters::blame_vanished() {
  for (const auto& [workers, roster] : rosters_) roster->blame_vanished();
}

void Rosters::rank_exited(int worker, const std::string& host, const std::string& how) {
  if (size_) exits_.push_back({worker, host, how});
  lobby_.take(worker);
  for (const auto& [workers, roster] : rosters_) roster->rank_exited(worker, host, how);
}

void Rosters::connection_silent(ConnectionId connection, const std::string& how) {
  const auto known = roster_of_.find(connection);
  if (known != roster_of_.end()) known->second->connection_silent(connection, how);
}

void Rosters::broadcast(const ServerMessage& message) {
  for (const auto& [workers, roster] : rosters_) roster->broadcast(message);
}

void Rosters::form(const std::vector<int>& workers) {
  const auto roster = std::make_shared<Roster>(workers, outlets_, elastic_generations_++);
  rosters_[{}] = roster;
  for (int rank = 0; const int worker : workers) {
    Applicant applicant = lobby_.take(worker).value();
    applicant.join.rank = rank++;
    applicant.join.size = static_cast<int>(workers.size());
    roster_of_[applicant.connection] = roster;
    roster->receive(applicant.connection, applicant.join);
  }
}

void Rosters::dismiss(int worker, const std::string& reason) {
  if (const auto applicant = lobby_.take(worker)) {
    outlets_.send(applicant->connection, Dismissed{reason});
  }
}

std::optional<int> Rosters::worker_at(ConnectionId connection) const {
  const auto known = roster_of_.find(connection);
  return known == roster_of_.end() ? lobby_.worker_at(connection)
                                   : known->second->worker_at(connection);
}

std::optional<ConnectionId> Rosters::connection_of(int worker) const {
  for (const auto& [workers, roster] : rosters_) {
    if (const auto connection = roster->connection_of(worker)) return connection;
  }
  return lobby_.connection_of(worker);
}

std::optional<ConnectionId> Rosters::connection_of_peer(ConnectionId member, int rank) const {
  const auto known = roster_of_.find(member);
  if (known == roster_of_.end()) return std::nullopt;
  const std::vector<int>& workers = known->second->workers();
  return rank < std::ssize(workers) ? known->second->connection_of(workers[rank]) : std::nullopt;
}

bool Rosters::awaits(int worker) const {
  if (!size_) return !lobby_.empty() && !lobby_.connection_of(worker);
  return std::ranges::any_of(rosters_,
                             [&](const auto& each) { return each.second->awaits(worker); });
}

bool Rosters::has_members() const {
  return std::ranges::any_of(rosters_, [](const auto& each) { return each.second->has_members(); });
}

std::optional<int> Rosters::first_to_leave(int worker) const {
  const auto subset = last_subset_.find(worker);
  return (subset == last_subset_.end() ? rosters_.at({}) : subset->second)->first_to_leave();
}

Survey Rosters::survey() const {
  Survey survey;
  for (const auto& [workers, roster] : rosters_) roster->add_to(survey);
  lobby_.add_to(survey);
  return survey;
}

}  // namespace hvd
