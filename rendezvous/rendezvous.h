// Forms the generations of a fixed group of workers. It is a state machine without I/O.
//
// A generation forms when every worker has joined. When all have joined again, the next one forms.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "rendezvous/generation.h"

namespace hvd {

class Rendezvous {
 public:
  // `workers` is indexed by rank.
  Rendezvous(std::vector<int> workers, RendezvousCallbacks callbacks,
             std::uint64_t first_generation = 0);
  Rendezvous(const Rendezvous&) = delete;
  Rendezvous& operator=(const Rendezvous&) = delete;

  // Throws an Error of kind kProtocol for a message that its sender may not send.
  void receive(ConnectionId from, const RankMessage& message);
  // `has_bystanders` tells that the launch has live workers outside this group.
  void advance(Clock::duration elapsed, bool has_bystanders = false);

  // Returns true if a member disconnected without a Leave. Its exit status would explain more, so
  // the caller waits a moment for rank_exited(), and then calls blame_vanished().
  bool connection_lost(ConnectionId connection);
  void blame_vanished();
  // `how` continues the sentence "rank 2 on node1 ...". A worker of another group is ignored.
  void rank_exited(int worker, const std::string& host, const std::string& how);
  void connection_silent(ConnectionId connection, const std::string& how);

  void broadcast(const ServerMessage& message);

  const std::vector<int>& workers() const { return workers_; }
  // The worker on this connection, whether it is a member or still joining.
  std::optional<int> worker_at(ConnectionId connection) const;
  std::optional<ConnectionId> connection_of(int worker) const;
  // Whether other workers wait in init for this one.
  bool awaits(int worker) const;
  bool has_members() const { return generation_ && generation_->has_members(); }
  std::optional<int> first_to_leave() const;
  void add_to(WorkerStates& worker_states) const;

 private:
  int size() const { return static_cast<int>(workers_.size()); }
  std::optional<int> member_at(ConnectionId connection) const;
  void apply(ConnectionId from, const Join& join);
  std::optional<std::string> objection_to(const Join& join) const;
  void form_generation();
  std::string describe_missing() const;
  void refuse_joiners(const std::string& cause);
  void refuse(const JoiningWorker& joiner, const std::string& cause) const;
  std::vector<JoiningWorker> take_joiners();
  void withdraw(ConnectionId connection);

  std::vector<int> workers_;
  std::unordered_map<int, int> rank_of_worker_;
  RendezvousCallbacks callbacks_;
  std::map<int, JoiningWorker> joiners_;                // By rank.
  std::unordered_map<ConnectionId, int> claimed_rank_;  // Of each joining worker.
  Clock::duration joiners_waited_{};
  std::optional<std::string> first_exit_;
  std::uint64_t next_generation_;
  std::optional<Generation> generation_;
};

}  // namespace hvd
