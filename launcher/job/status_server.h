// Answers `horovodrun --status` for the job that this process runs.
#pragma once

#include <functional>
#include <list>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "launcher/job/launch_plan.h"
#include "launcher/job/status_protocol.h"
#include "launcher/job/status_registry.h"
#include "launcher/supervisor/worker_table.h"
#include "launcher/system/event_loop.h"
#include "net/channel.h"
#include "net/listener.h"
#include "rendezvous/server.h"

namespace hvd::launcher {

class StatusService {
 public:
  StatusService(EventLoop& loop, const LaunchPlan& plan, const WorkerTable& worker_table,
                Server& server, std::function<bool(int worker)> is_stopped);

  void note_pid(int worker, int pid) { pids_[worker] = pid; }
  void note_stacks(const server_event::StacksReceived& stacks);

 private:
  struct Client {
    explicit Client(EventLoop& loop) : timer(loop) {}

    std::unique_ptr<Channel> channel;
    Timer timer;
    std::set<int> awaited_workers;
    std::map<int, std::string> stacks;  // By worker.
  };

  void listen_for_other_hosts(const LaunchPlan& plan);
  template <typename Socket>
  void serve(Socket socket);
  void on_request(Client& client, std::string_view request);
  void answer(Client& client) const;
  RankStatus describe(int worker, const WorkerStates& worker_states) const;

  EventLoop* loop_;
  JobIdentity identity_;
  std::vector<std::string> command_;
  const WorkerTable* worker_table_;
  Server* server_;
  std::function<bool(int)> is_stopped_;
  Clock::time_point start_ = Clock::now();
  std::map<int, int> pids_;  // By worker.
  Listener listener_;
  std::list<Client> clients_;
  std::optional<AuthenticatingListener> remote_listener_;
  std::optional<RegistryPublisher> publisher_;
};

}  // namespace hvd::launcher
