// The job's rendezvous server. On one authenticated TCP port it forms generations, serves their
// key-value stores, and pings every rank.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "common/deadline.h"
#include "common/log.h"
#include "net/endpoint.h"
#include "net/secret.h"
#include "rendezvous/events.h"

namespace asio {
class io_context;
}

namespace hvd {

// Use it only on the thread that runs `loop`, which must block or ignore SIGPIPE. The loop does not
// run out of work until the server is destroyed.
class Server {
 public:
  // Runs from the loop, never inside a call to the server, and must not block.
  using EventHandler = std::function<void(const ServerEvent& event)>;

  // Without a size, the job is elastic. Pass a `timeline` if that must outlive the server.
  Server(asio::io_context& loop, const Endpoint& endpoint, const Secret& secret,
         std::optional<int> job_size, const Log& log, EventHandler on_event = nullptr,
         std::shared_ptr<TimelineWriter> timeline = nullptr);
  Server(const Server&) = delete;
  Server& operator=(const Server&) = delete;
  ~Server();

  std::uint16_t port() const;
  bool is_elastic() const;

  // Reports that a worker has exited, so that nobody waits for it. `how` continues the sentence
  // "rank 2 on node1 ...", as in "exited with status 7".
  void rank_exited(int worker, const std::string& host, const std::string& how);

  // For an elastic job. The workers given to form() must be pending. Their order gives their ranks.
  void form(const std::vector<int>& workers);
  void dismiss(int worker, const std::string& reason);
  void announce(const HostsChanged& change);

  // Whether any rank is in a generation, and has neither left nor disconnected.
  bool has_members() const;
  // Whether the worker is in init, or between init and shutdown.
  bool is_connected(int worker) const;
  // Whether other workers wait in init for this one.
  bool awaits(int worker) const;
  // Whether any rank has answered its latest ping.
  bool hears_ranks() const;
  // Whether the worker is connected, and its answer to a ping is late.
  bool is_silent(int worker) const;
  // Call it at every heartbeat while a debugger holds the worker. Its silence so far does not
  // count, and no stall grows older, since the worker's last report is out of date.
  void excuse(int worker);
  // Whether any process has ever called init.
  bool has_had_ranks() const;
  // For how long the kernel of an agent's host has not answered. Zero while it does.
  Clock::duration silence_of_host(int host) const;
  // What an agent's own connection to this server shows. Nothing if it has none.
  struct AgentContact {
    Clock::time_point last_heard;
    Clock::time_point last_resumed;  // When it last came back after an outage.
  };
  std::optional<AgentContact> contact_with_agent(int host) const;

  // The worker that first left the job of `worker`, by shutting down, failing or dying. Its peers
  // then get errors and may exit before it does, but its own exit is the better explanation.
  std::optional<int> first_to_leave(int worker) const;

  WorkerStates worker_states() const;
  // The answer arrives as an event. Returns false if the worker is not connected.
  bool ask_for_stacks(int worker);

 private:
  class State;
  std::shared_ptr<State> state_;
};

}  // namespace hvd
