// Starts an agent and carries its input and output, through a child process or through libssh2.
#pragma once

#include <sys/resource.h>
#include <sys/types.h>

#include <functional>
#include <memory>
#include <string>

#include "launcher/remote/commands.h"
#include "launcher/remote/route.h"
#include "launcher/remote/start_failure.h"
#include "launcher/system/event_loop.h"

namespace hvd::launcher {

// Destroying it kills a remote shell. A local agent is left to clean up after itself.
class AgentProcess {
 public:
  // Handlers run from the loop, never from the constructor. At most one of on_exit and on_failure
  // runs.
  struct Handlers {
    std::function<void(const std::string& text)> on_note;  // For --verbose.
    std::function<void(const ExitStatus& status)> on_exit;
    std::function<void(const StartFailure& failure)> on_failure;
  };
  struct Request {
    Route route;
    Words agent_arguments;
    Deadline deadline = Deadline::never();  // The deadline for logging in.
    rlimit descriptor_limit{};
  };
  // The agent's ends of a socket for its stdin and stdout, and of a pipe for a remote agent's
  // stderr.
  struct Ends {
    Descriptor stream;
    Descriptor errors;
  };

  AgentProcess(EventLoop& loop, Request request, Ends ends, Handlers handlers);
  AgentProcess(const AgentProcess&) = delete;
  AgentProcess& operator=(const AgentProcess&) = delete;
  ~AgentProcess();

  // Call it on SIGCHLD.
  void check_process();

 private:
  void start(Ends ends);
  void start_local_agent(const Ends& ends);
  void start_remote_shell(const Words& words, Environment environment, const Ends& ends);
  void start_ssh(const std::string& script, Ends ends);
  // Runs `step`, and reports a failure to start its process through the handlers.
  void attempt(const Task& step);

  EventLoop::Poster post_;  // Drops the task if this object is gone by then.
  Request request_;
  Handlers handlers_;
  pid_t child_ = 0;
  std::shared_ptr<void> life_ = std::make_shared<bool>();
};

}  // namespace hvd::launcher
