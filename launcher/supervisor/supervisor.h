// Decides when a job ends, how, and what caused it. It is a state machine without I/O or a clock:
// events go in, and actions come out.
//
// A static job ends at its first failure. In an elastic job, the ElasticDriver tries to recover.
#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "launcher/supervisor/elastic_driver.h"
#include "launcher/supervisor/events.h"
#include "launcher/supervisor/failure_analyzer.h"
#include "launcher/supervisor/worker_table.h"

namespace hvd::launcher {

struct Timeouts {
  // The time from a failure to SIGTERM, in which the other ranks can handle their errors.
  Clock::duration notice = std::chrono::seconds(2);
  // The time from SIGTERM to SIGKILL.
  std::chrono::seconds grace{5};
  // It replaces `grace` once a scheduler is ending the job.
  std::chrono::seconds preemption = grace;
  // For this long after a scheduler's warning, a failure brings the other ranks no SIGTERM.
  std::chrono::seconds warning{};
  // How long after a failure a suspected rank may take to exit by itself. Python can take seconds
  // to unload a framework.
  Clock::duration suspect = std::chrono::seconds(4);
  // How long we wait after SIGKILL, for example for a process that is stuck in a driver.
  Clock::duration kill = std::chrono::seconds(10);
};

class Supervisor {
 public:
  // For a static job. Every rank counts as running, and the first event returns the actions that
  // start them.
  explicit Supervisor(const Layout& layout, Timeouts timeouts = {});
  // For an elastic job. It starts nothing until hosts are listed.
  Supervisor(const ElasticRules& rules, Timeouts timeouts);
  Supervisor(const Supervisor&) = delete;
  Supervisor& operator=(const Supervisor&) = delete;

  Actions handle(const Event& event, Time now);

  // When to send the next TimePassed.
  std::optional<Time> next_deadline() const;
  bool is_over() const { return worker_table_.live_hosts().empty() && !is_recovering(); }
  const WorkerTable& worker_table() const { return worker_table_; }
  // Final once the job is over.
  JobOutcome outcome() const;

 private:
  enum class Phase : std::uint8_t { kRunning, kOnNotice, kEnding, kKilling };

  bool is_recovering() const { return driver_ && phase_ == Phase::kRunning; }

  void on(const event::RankExited& exit, Time now);
  void on(const event::RankFroze& froze, Time now);
  void on(const event::AgentEnded& ended, Time now);
  void on(const event::StartFailed& failed, Time now);
  void on(const event::LibraryUsed& used, Time now);
  void on(const event::Aborted& aborted, Time now);
  void on(const event::Interrupted& interrupt, Time now);
  void on(const event::Warned& warned, Time now);
  void on(const event::LeftoversKilled& killed, Time now);
  void on(const event::OutputClosed& closed, Time now);
  void on(const event::TimePassed& passed, Time now);
  void on(const server_event::Formed& formed, Time now);
  void on(const server_event::Failed& failed, Time now);
  void on(const server_event::Interrupted& interrupted, Time now);

  void end_for(std::string cause, int status, int signal, Time now);
  void announce_culprit();
  void drop_suspicion(int signal);
  void give_notice(Time now);
  void begin_ending(int signal, Time now);
  void wait_until(Time deadline, Time now);
  void remind(Time now);
  void kill_everything(std::string when, Time now);
  std::vector<std::string> describe_kills() const;
  void abandon_hosts();
  bool was_ended_by_us(const event::RankExited& exit) const;

  Timeouts timeouts_;
  WorkerTable worker_table_;
  FailureAnalyzer analyzer_{worker_table_};
  Actions actions_;
  std::optional<ElasticDriver> driver_;

  Phase phase_ = Phase::kRunning;
  Time phase_deadline_;
  std::optional<Time> suspect_deadline_;
  std::optional<Time> reminder_;  // When to say whom a long phase is waiting for.
  Time warning_end_;
  std::set<int> signals_sent_;
  std::set<int> frozen_;  // Workers that we killed because they were frozen.
  // Whom kill_everything() has hit, and the end of a sentence that says when and why.
  std::set<int> killed_workers_;
  std::set<std::string> hosts_with_leftovers_;
  std::string kill_reason_;
  bool was_interrupted_ = false;
  bool is_preempted_ = false;
  bool is_library_used_ = false;
  std::vector<std::string> remarks_;       // Problems that followed the root cause.
  std::optional<std::string> conclusion_;  // Why an elastic job could not go on.
};

}  // namespace hvd::launcher
