// All rendezvous of one launch: one for all its workers, and one for each subset that forms a job.
// In an elastic launch, the launcher picks each generation from the pending workers.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "rendezvous/generation.h"
#include "rendezvous/rendezvous.h"

namespace hvd {

// Holds the workers of an elastic job that wait in init, until the launcher picks the next
// generation.
class PendingWorkers {
 public:
  explicit PendingWorkers(RendezvousCallbacks callbacks) : callbacks_(std::move(callbacks)) {}

  // Throws an Error of kind kProtocol for a message that its sender may not send.
  void receive(ConnectionId from, const RankMessage& message);
  void withdraw(ConnectionId connection);
  // Removes the worker and returns it, or nothing if it is not waiting.
  std::optional<JoiningWorker> take(int worker);

  std::optional<int> worker_at(ConnectionId connection) const;
  std::optional<ConnectionId> connection_of(int worker) const;
  bool empty() const { return waiting_.empty(); }
  void add_to(WorkerStates& worker_states) const;

 private:
  RendezvousCallbacks callbacks_;
  std::map<int, JoiningWorker> waiting_;  // By worker.
  std::unordered_map<ConnectionId, int> worker_at_;
};

// Methods with the same name as in Rendezvous forward to the one that is concerned.
class RendezvousSet {
 public:
  // Without a size, the launch is elastic.
  RendezvousSet(std::optional<int> size, RendezvousCallbacks callbacks);

  void receive(ConnectionId from, const RankMessage& message);
  void advance(Clock::duration elapsed);
  bool connection_lost(ConnectionId connection);
  void blame_vanished();
  void rank_exited(int worker, const std::string& host, const std::string& how);
  void connection_silent(ConnectionId connection, const std::string& how);
  void broadcast(const ServerMessage& message);

  bool is_elastic() const { return !size_; }
  // For an elastic launch. All `workers` must be pending. Their order gives their ranks.
  void form(const std::vector<int>& workers);
  void dismiss(int worker, const std::string& reason);

  std::optional<int> worker_at(ConnectionId connection) const;
  std::optional<ConnectionId> connection_of(int worker) const;
  // The connection of `rank` in the job that `member` belongs to.
  std::optional<ConnectionId> connection_of_peer(ConnectionId member, int rank) const;
  bool awaits(int worker) const;
  bool has_members() const;
  // The first to leave the job that `worker` joined last.
  std::optional<int> first_to_leave(int worker) const;
  WorkerStates worker_states() const;

 private:
  using Workers = std::vector<int>;
  struct Exit {
    int worker;
    std::string host;
    std::string how;
  };

  void admit(ConnectionId from, const Join& join);
  std::shared_ptr<Rendezvous> rendezvous_for(const Workers& workers);

  std::optional<int> size_;
  RendezvousCallbacks callbacks_;
  PendingWorkers pending_;
  std::uint64_t elastic_generations_ = 0;
  // The empty key is for the rendezvous of all workers, or the latest one of an elastic launch.
  std::map<Workers, std::shared_ptr<Rendezvous>> by_workers_;
  std::unordered_map<ConnectionId, std::shared_ptr<Rendezvous>> rendezvous_of_;
  std::unordered_map<int, std::shared_ptr<Rendezvous>> last_subset_;  // By worker.
  std::vector<Exit> exits_;  // Replayed to each new rendezvous.
};

}  // namespace hvd
