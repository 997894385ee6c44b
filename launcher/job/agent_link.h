// The launcher's end of the connection to one host's agent.
#pragma once

#include <sys/resource.h>
#include <sys/types.h>

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "launcher/agent/protocol.h"
#include "launcher/system/event_loop.h"
#include "rendezvous/channel.h"

namespace hvd::launcher {

// A child process whose standard input and output lead to an agent.
struct AgentProcess {
  pid_t pid = 0;
  Descriptor socket;
};

AgentProcess start_local_agent(const rlimit& descriptor_limit);

// Destroying the link makes the agent kill its ranks, just as the launcher's death does.
class AgentLink {
 public:
  struct Handlers {
    // Gets all but report::Finished. An Error thrown from here ends the link.
    std::function<void(const Report&)> on_report;
    // Runs once, last, when the process is gone. `error` is empty if the agent finished its work.
    std::function<void(const std::string& error)> on_end;
  };

  AgentLink(EventLoop& loop, AgentProcess process, Handlers handlers);

  void send(const Order& order);
  // Lets the agent send as much output again as it has sent. Small amounts are saved up.
  void renew_credit(Stream stream);
  // Call it on SIGCHLD.
  void check_process();

 private:
  void on_frame(std::string_view frame);
  void on_close(const std::string& reason);

  pid_t pid_;
  Handlers handlers_;
  std::unique_ptr<Channel> channel_;
  PerStream<int> used_credit_;
  std::optional<report::Finished> finished_;
  std::string close_reason_;
  bool has_ended_ = false;
};

}  // namespace hvd::launcher
