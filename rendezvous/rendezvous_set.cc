#include "rendezvous/rendezvous_set.h"

#include <algorithm>
#include <numeric>
#include <set>
#include <utility>

#include "common/error.h"

namespace hvd {

void PendingWorkers::receive(ConnectionId from, const RankMessage& message) {
  if (const auto* join = std::get_if<Join>(&message)) {
    if (!worker_at_.emplace(from, join->rank).second) {
      throw Error(ErrorKind::kProtocol, "it joined twice");
    }
    waiting_[join->rank] = {from, join->rank, *join};
    callbacks_.report(server_event::Arrived{join->rank});
  } else if (std::holds_alternative<Leave>(message)) {
    withdraw(from);
    callbacks_.send(from, LeaveAck{});
  } else if (std::holds_alternative<ReportFailure>(message)) {
    withdraw(from);
  } else if (!std::holds_alternative<Heartbeat>(message) &&
             !std::holds_alternative<Stacks>(message)) {
    throw Error(ErrorKind::kProtocol, "it used the store before it had joined");
  }
}

void PendingWorkers::withdraw(ConnectionId connection) {
  if (const auto worker = worker_at(connection)) {
    take(*worker);
    callbacks_.report(server_event::Withdrew{*worker});
  }
}

std::optional<JoiningWorker> PendingWorkers::take(int worker) {
  auto entry = waiting_.extract(worker);
  if (!entry) return std::nullopt;
  worker_at_.erase(entry.mapped().connection);
  return std::move(entry.mapped());
}

std::optional<int> PendingWorkers::worker_at(ConnectionId connection) const {
  const auto found = worker_at_.find(connection);
  return found == worker_at_.end() ? std::nullopt : std::optional(found->second);
}

std::optional<ConnectionId> PendingWorkers::connection_of(int worker) const {
  const auto found = waiting_.find(worker);
  return found == waiting_.end() ? std::nullopt : std::optional(found->second.connection);
}

void PendingWorkers::add_to(WorkerStates& worker_states) const {
  for (const auto& [worker, joiner] : waiting_) worker_states.workers[worker] = {};
}

RendezvousSet::RendezvousSet(std::optional<int> size, RendezvousCallbacks callbacks)
    : size_(size), callbacks_(std::move(callbacks)), pending_(callbacks_) {
  Workers everybody(size.value_or(0));
  std::iota(everybody.begin(), everybody.end(), 0);
  by_workers_[{}] = std::make_shared<Rendezvous>(std::move(everybody), callbacks_);
}

void RendezvousSet::receive(ConnectionId from, const RankMessage& message) {
  const auto* join = std::get_if<Join>(&message);
  if (const auto known = rendezvous_of_.find(from); known != rendezvous_of_.end()) {
    known->second->receive(from, message);
  } else if (join != nullptr && !pending_.worker_at(from)) {
    admit(from, *join);
  } else {
    pending_.receive(from, message);
  }
}

void RendezvousSet::admit(ConnectionId from, const Join& join) {
  if (join.is_elastic == size_.has_value()) {
    return callbacks_.send(from,
                           JobFailed{"this process and its launcher disagree on whether the job "
                                     "is elastic; check that nothing changes " +
                                     std::string(variables::kWorker)});
  }
  if (!size_) {
    if (connection_of(join.rank))
      return callbacks_.send(from, JobFailed{duplicate_rank_error(join.rank)});
    return pending_.receive(from, join);
  }
  if (std::ranges::any_of(join.members, [this](int worker) { return worker >= size_; })) {
    throw Error(ErrorKind::kProtocol, "it names ranks that were not launched");
  }
  const std::shared_ptr<Rendezvous> rendezvous = rendezvous_of_[from] =
      rendezvous_for(join.members);
  if (join.members.empty()) {
    last_subset_.erase(join.rank);
  } else if (std::cmp_less(join.rank, join.members.size())) {
    last_subset_[join.members[join.rank]] = rendezvous;
  }
  rendezvous->receive(from, join);
}

std::shared_ptr<Rendezvous> RendezvousSet::rendezvous_for(const Workers& workers) {
  std::shared_ptr<Rendezvous>& rendezvous = by_workers_[workers];
  if (rendezvous) return rendezvous;
  rendezvous = std::make_shared<Rendezvous>(workers, callbacks_);
  for (const Exit& exit : exits_) rendezvous->rank_exited(exit.worker, exit.host, exit.how);
  return rendezvous;
}

void RendezvousSet::advance(Clock::duration elapsed) {
  for (const auto& [workers, rendezvous] : by_workers_) {
    std::set<int> accounted(workers.begin(), workers.end());
    if (!workers.empty()) {
      for (const Exit& exit : exits_) accounted.insert(exit.worker);
    }
    rendezvous->advance(elapsed, !workers.empty() && std::ssize(accounted) < size_.value_or(0));
  }
}

bool RendezvousSet::connection_lost(ConnectionId connection) {
  pending_.withdraw(connection);
  const auto entry = rendezvous_of_.extract(connection);
  return entry && entry.mapped()->connection_lost(connection);
}

void RendezvousSet::blame_vanished() {
  for (const auto& [workers, rendezvous] : by_workers_) rendezvous->blame_vanished();
}

void RendezvousSet::rank_exited(int worker, const std::string& host, const std::string& how) {
  if (size_) exits_.push_back({worker, host, how});
  pending_.take(worker);
  for (const auto& [workers, rendezvous] : by_workers_) rendezvous->rank_exited(worker, host, how);
}

void RendezvousSet::connection_silent(ConnectionId connection, const std::string& how) {
  const auto known = rendezvous_of_.find(connection);
  if (known != rendezvous_of_.end()) known->second->connection_silent(connection, how);
}

void RendezvousSet::broadcast(const ServerMessage& message) {
  for (const auto& [workers, rendezvous] : by_workers_) rendezvous->broadcast(message);
}

void RendezvousSet::form(const std::vector<int>& workers) {
  const auto rendezvous = std::make_shared<Rendezvous>(workers, callbacks_, elastic_generations_++);
  by_workers_[{}] = rendezvous;
  for (int rank = 0; const int worker : workers) {
    JoiningWorker joiner = pending_.take(worker).value();
    joiner.join.rank = rank++;
    joiner.join.size = static_cast<int>(workers.size());
    rendezvous_of_[joiner.connection] = rendezvous;
    rendezvous->receive(joiner.connection, joiner.join);
  }
}

void RendezvousSet::dismiss(int worker, const std::string& reason) {
  if (const auto joiner = pending_.take(worker)) {
    callbacks_.send(joiner->connection, Dismissed{reason});
  }
}

std::optional<int> RendezvousSet::worker_at(ConnectionId connection) const {
  const auto known = rendezvous_of_.find(connection);
  return known == rendezvous_of_.end() ? pending_.worker_at(connection)
                                       : known->second->worker_at(connection);
}

std::optional<ConnectionId> RendezvousSet::connection_of(int worker) const {
  for (const auto& [workers, rendezvous] : by_workers_) {
    if (const auto connection = rendezvous->connection_of(worker)) return connection;
  }
  return pending_.connection_of(worker);
}

std::optional<ConnectionId> RendezvousSet::connection_of_peer(ConnectionId member, int rank) const {
  const auto known = rendezvous_of_.find(member);
  if (known == rendezvous_of_.end()) return std::nullopt;
  const std::vector<int>& workers = known->second->workers();
  return rank < std::ssize(workers) ? known->second->connection_of(workers[rank]) : std::nullopt;
}

bool RendezvousSet::awaits(int worker) const {
  if (!size_) return !pending_.empty() && !pending_.connection_of(worker);
  return std::ranges::any_of(by_workers_,
                             [&](const auto& each) { return each.second->awaits(worker); });
}

bool RendezvousSet::has_members() const {
  return std::ranges::any_of(by_workers_,
                             [](const auto& each) { return each.second->has_members(); });
}

std::optional<int> RendezvousSet::first_to_leave(int worker) const {
  const auto subset = last_subset_.find(worker);
  return (subset == last_subset_.end() ? by_workers_.at({}) : subset->second)->first_to_leave();
}

WorkerStates RendezvousSet::worker_states() const {
  WorkerStates worker_states;
  for (const auto& [workers, rendezvous] : by_workers_) rendezvous->add_to(worker_states);
  pending_.add_to(worker_states);
  return worker_states;
}

}  // namespace hvd
