// Finds out why a rank or an agent is silent: it is stopped, or frozen, or its host is gone.
#pragma once

#include <functional>
#include <map>
#include <set>
#include <string>

#include "common/deadline.h"
#include "launcher/job/agent_connections.h"
#include "launcher/supervisor/worker_table.h"
#include "rendezvous/health/ping.h"
#include "rendezvous/server.h"

namespace hvd::launcher {

// The watchdog pings the agents. The rendezvous server pings the ranks that have called init.
class Watchdog {
 public:
  struct Handlers {
    std::function<void(const event::AgentEnded& loss)> on_host_lost;
    // `how` continues the sentence "rank 2 on node1 ...".
    std::function<void(int worker, const std::string& how)> on_rank_frozen;
    // A debugger has stopped the rank, which is waited for. This runs once for each worker.
    std::function<void(int worker)> on_rank_held;
  };

  Watchdog(EventLoop& loop, std::chrono::seconds limit, const WorkerTable& worker_table,
           AgentConnections& agents, Server& server, Handlers handlers);

  void hear(int host, const report::Pong& pong);
  void explain(const server_event::Silent& silent);
  // Returns whether the host is lost, and if so reports that. Call it before acting on a failure
  // that a host reports: if a link is cut in one direction, the far end may time out first, and its
  // ranks then fail.
  bool finds_lost(int host);
  // Runs the task once every agent has carried out all its orders so far, or after `limit`.
  void after_orders(Clock::duration limit, Task task);

  bool is_stopped(int worker) const { return stopped_for_.contains(worker); }

 private:
  void beat();
  void ping(int host);
  void watch_stopped_ranks(Clock::duration elapsed);
  void note_end_of_outage(int host);
  bool has_stopped_calling(int host) const;
  void lose(int host, bool blames_link = false);
  void end_wait();

  std::chrono::seconds limit_;
  const WorkerTable* worker_table_;
  AgentConnections* connections_;
  Server* server_;
  Handlers handlers_;
  Timer timer_;
  AwakeClock clock_;
  PingTracker agents_;
  std::set<int> watched_;
  // By host: when its last outage ended, and its last one that took half the limit or more.
  std::map<int, Clock::time_point> outage_ends_;
  std::map<int, Clock::time_point> long_outage_ends_;
  // By worker: how long it was stopped while others waited.
  std::map<int, Clock::duration> stopped_for_;
  std::set<int> ever_held_;

  std::uint64_t last_serial_ = 0;
  std::map<int, std::uint64_t> awaited_serials_;  // By host.
  Task after_orders_;
  Timer wait_timer_;
};

}  // namespace hvd::launcher
