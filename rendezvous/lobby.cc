#include "rendezvous/lobby.h"

#include <utility>

#include "common/error.h"

namespace hvd {

void Lobby::receive(ConnectionId from, const RankMessage& message) {
  if (const auto* join = std::get_if<Join>(&message)) {
    if (!worker_at_.emplace(from, join->rank).second) {
      throw Error(ErrorKind::kProtocol, "it joined twice");
    }
    waiting_[join->rank] = {from, join->rank, *join};
    outlets_.tell(news::Arrived{join->rank});
  } else if (std::holds_alternative<Leave>(message)) {
    withdraw(from);
    outlets_.send(from, Farewell{});
  } else if (std::holds_alternative<ReportFailure>(message)) {
    withdraw(from);
  } else if (!std::holds_alternative<Heartbeat>(message)) {
    throw Error(ErrorKind::kProtocol, "it used the store before it had joined");
  }
}

void Lobby::withdraw(ConnectionId connection) {
  if (const auto worker = worker_at(connection)) {
    take(*worker);
    outlets_.tell(news::Withdrew{*worker});
  }
}

std::optional<Applicant> Lobby::take(int worker) {
  auto entry = waiting_.extract(worker);
  if (!entry) return std::nullopt;
  worker_at_.erase(entry.mapped().connection);
  return std::move(entry.mapped());
}

std::optional<int> Lobby::worker_at(ConnectionId connection) const {
  const auto found = worker_at_.find(connection);
  return found == worker_at_.end() ? std::nullopt : std::optional(found->second);
}

std::optional<ConnectionId> Lobby::connection_of(int worker) const {
  const auto found = waiting_.find(worker);
  return found == waiting_.end() ? std::nullopt : std::optional(found->second.connection);
}

void Lobby::add_to(Survey& survey) const {
  for (const auto& [worker, applicant] : waiting_) survey.workers[worker] = {};
}

}  // namespace hvd
