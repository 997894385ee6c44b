// The supervisor's input events and output actions. Hosts and workers are numbered as in
// WorkerTable.
#pragma once

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "common/deadline.h"
#include "launcher/agent/protocol.h"
#include "launcher/plan/layout.h"
#include "launcher/system/process.h"
#include "rendezvous/events.h"

namespace hvd::launcher {

namespace event {

struct RankExited {
  int worker = 0;
  ExitStatus status;
  std::optional<int> first_to_leave;  // As the rendezvous server knows it.
  std::vector<std::string> last_errors;
};
// The rank has been silent for too long, though its agent answers.
struct RankFroze {
  int worker = 0;
  std::string how;  // Continues the sentence "rank 2 on node1 ...".
  std::vector<std::string> last_errors;
};
// The host's agent has exited or was lost.
struct AgentEnded {
  int host = 0;
  std::string error;  // Empty if it finished its work.
  // If so, `error` continues the sentence "node1, with rank 2, ...".
  bool is_unreachable = false;
};
// No rank was started on this host, and none will be.
struct StartFailed {
  int host = 0;
  std::string error;  // Empty if we cancelled it ourselves.
};
// Some rank has called init, so ranks now get an error when another fails.
struct LibraryUsed {};
struct HostsListed {
  std::vector<Host> hosts;
};
// The launcher cannot go on.
struct Aborted {
  std::string error;
};
// The launcher was told to end the job.
struct Interrupted {
  int signal = 0;
  bool is_preemption = false;  // A scheduler sent the signal, and will send SIGKILL itself.
};
// The ranks have got SIGUSR1 or SIGUSR2, by which schedulers warn of the job's end.
struct Warned {};
// KillHost found only processes that the ranks had left behind.
struct LeftoversKilled {
  int host = 0;
};
// Nobody reads the launcher's output any more.
struct OutputClosed {};
struct TimePassed {};

}  // namespace event

namespace action {

// Also starts the host's agent, if it has none yet.
struct StartRanks {
  int host = 0;
  HostLayout layout;
  int job_size = 0;
  std::vector<order::NewWorker> new_workers;  // Empty in a static job, where all start.

  bool operator==(const StartRanks&) const = default;
};
// Sends the signal to the worker's process group.
struct EndRank {
  int worker = 0;
  int signal = 0;

  bool operator==(const EndRank&) const = default;
};
// Lets an elastic job's agent leave when its ranks have.
struct RetireHost {
  int host = 0;

  bool operator==(const RetireHost&) const = default;
};
// Kills every process of the job on the host.
struct KillHost {
  int host = 0;

  bool operator==(const KillHost&) const = default;
};
struct Announce {
  std::string text;
  Stream stream = Stream::kStdout;

  bool operator==(const Announce&) const = default;
};
// These three are for the rendezvous server.
struct Form {
  std::vector<int> workers;

  bool operator==(const Form&) const = default;
};
struct Dismiss {
  int worker = 0;
  std::string reason;

  bool operator==(const Dismiss&) const = default;
};
struct TellOfChange {
  bool has_removals = false;
  bool has_additions = false;

  bool operator==(const TellOfChange&) const = default;
};

}  // namespace action

using Event =
    std::variant<event::RankExited, event::RankFroze, event::AgentEnded, event::StartFailed,
                 event::LibraryUsed, event::HostsListed, event::Aborted, event::Interrupted,
                 event::Warned, event::LeftoversKilled, event::OutputClosed, event::TimePassed,
                 server_event::Arrived, server_event::Withdrew, server_event::Formed,
                 server_event::Failed, server_event::Interrupted, server_event::HoldsState>;
using Action =
    std::variant<action::StartRanks, action::EndRank, action::RetireHost, action::KillHost,
                 action::Announce, action::Form, action::Dismiss, action::TellOfChange>;
using Actions = std::vector<Action>;

using Time = Clock::time_point;

// Prefixes a message of the launcher itself.
inline std::string own_line(std::string_view text) { return "horovodrun: " + std::string(text); }
inline Action remark(std::string_view text) {
  return action::Announce{own_line(text), Stream::kStderr};
}

}  // namespace hvd::launcher
