// Holds the workers of an elastic job that wait in init, until the launcher picks the next
// generation.
#pragma once

#include <map>
#include <optional>
#include <unordered_map>

#include "rendezvous/generation.h"

namespace hvd {

class Lobby {
 public:
  explicit Lobby(Outlets outlets) : outlets_(std::move(outlets)) {}

  // Throws an Error of kind kProtocol for a message that its sender may not send.
  void receive(ConnectionId from, const RankMessage& message);
  void withdraw(ConnectionId connection);
  // Removes the worker and returns it, or nothing if it is not waiting.
  std::optional<Applicant> take(int worker);

  std::optional<int> worker_at(ConnectionId connection) const;
  std::optional<ConnectionId> connection_of(int worker) const;
  bool empty() const { return waiting_.empty(); }
  void add_to(Survey& survey) const;

 private:
  Outlets outlets_;
  std::map<int, Applicant> waiting_;  // By worker.
  std::unordered_map<ConnectionId, int> worker_at_;
};

}  // namespace hvd
