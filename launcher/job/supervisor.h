// Decides when a job ends, how, and who is to blame. A state machine with no I/O and no clock:
// events go in, and actions come out.
#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <variant>
#include <vector>

#include "common/deadline.h"
#include "launcher/plan/layout.h"
#include "launcher/system/exit_status.h"

namespace hvd::launcher {

namespace event {

struct RankExited {
  int rank = 0;
  ExitStatus status;
  std::optional<int> first_to_leave;  // As the rendezvous server knows it.
};
// Nothing more will come from this host.
struct AgentEnded {
  int host = 0;
  std::string error;  // Empty if it finished its work.
};
// No rank was started on this host, and none will be.
struct StartFailed {
  int host = 0;
  std::string error;  // Empty if we gave it up because the job is ending.
};
// The launcher was told to end the job.
struct Interrupted {
  int signal = 0;
};
// Nobody reads the launcher's output any more.
struct OutputClosed {};
struct TimePassed {};

}  // namespace event

namespace action {

// Sends the signal to the rank's process group.
struct EndRank {
  int rank = 0;
  int signal = 0;

  bool operator==(const EndRank&) const = default;
};
// Kills every process of the job on the host.
struct KillHost {
  int host = 0;

  bool operator==(const KillHost&) const = default;
};
// A line for standard output.
struct Announce {
  std::string text;

  bool operator==(const Announce&) const = default;
};

}  // namespace action

using Event = std::variant<event::RankExited, event::AgentEnded, event::StartFailed,
                           event::Interrupted, event::OutputClosed, event::TimePassed>;
using Action = std::variant<action::EndRank, action::KillHost, action::Announce>;

struct Verdict {
  int status = 0;
  std::vector<std::string> lines;  // The launcher's last words.
};

struct Timeouts {
  // From a request to end until SIGKILL.
  Clock::duration grace = std::chrono::seconds(5);
  // How much of that a suspect is left alone. Python can take seconds to unload a framework.
  Clock::duration suspect = std::chrono::seconds(4);
  // From SIGKILL until we stop waiting, as for a process that is stuck in a driver.
  Clock::duration kill = std::chrono::seconds(10);
};

class Supervisor {
 public:
  using Time = Clock::time_point;

  // Hosts are known by their position in `layout`. Every rank counts as running from the start.
  explicit Supervisor(Layout layout, Timeouts timeouts = {});

  std::vector<Action> handle(const Event& event, Time now);

  // When TimePassed is next due.
  std::optional<Time> next_deadline() const;
  bool is_over() const { return live_hosts_.empty(); }
  bool is_running(int rank) const { return running_ranks_.contains(rank); }
  int host_of(int rank) const { return host_of_rank_.at(rank); }
  // Final once the job is over.
  Verdict verdict() const;

 private:
  enum class Phase : std::uint8_t { kRunning, kEnding, kKilling };

  // A rank that raises an exception leaves the job on its way out. Its peers then get errors, and
  // may exit first. So when one fails, the rank that left first gets time to show its own status.
  struct Suspicion {
    int suspect = 0;
    int failed_rank = 0;
    Time deadline;
  };

  void on(const event::RankExited& exit, Time now);
  void on(const event::AgentEnded& ended, Time now);
  void on(const event::StartFailed& failed, Time now);
  void on(const event::Interrupted& interrupt, Time now);
  void on(const event::OutputClosed& closed, Time now);
  void on(const event::TimePassed& passed, Time now);

  void on_first_failure(const event::RankExited& exit, Time now);
  void blame(int rank, const ExitStatus& status, std::optional<int> left_earlier);
  void announce_culprit(int rank);
  void drop_suspicion(int signal);
  void end_job(Verdict cause, int signal, Time now);
  void begin_ending(int signal, Time now);
  void kill_everything(Time now);
  void abandon_hosts();
  bool was_ended_by_us(const ExitStatus& status) const;
  std::string name_rank(int rank) const;

  Layout layout_;
  Timeouts timeouts_;
  std::vector<int> host_of_rank_;
  std::set<int> running_ranks_;
  std::set<int> live_hosts_;

  Phase phase_ = Phase::kRunning;
  Time phase_deadline_;
  std::set<int> signals_sent_;
  bool was_interrupted_ = false;
  std::optional<Suspicion> suspicion_;
  std::optional<Verdict> cause_;
  std::vector<std::string> remarks_;  // Trouble that came after the cause.
  std::vector<Action> actions_;
};

}  // namespace hvd::launcher
