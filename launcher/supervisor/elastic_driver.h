// The part of the Supervisor that lets an elastic job recover from failures.
#pragma once

#include <optional>
#include <set>
#include <string>

#include "launcher/supervisor/failure_analyzer.h"
#include "launcher/supervisor/generation_planner.h"
#include "launcher/supervisor/slot_filler.h"

namespace hvd::launcher {

class ElasticDriver {
 public:
  // `analyzer` holds the first failure since the latest generation formed.
  ElasticDriver(const ElasticRules& rules, Clock::duration grace, WorkerTable& worker_table,
                FailureAnalyzer& analyzer, Actions& actions);
  ElasticDriver(const ElasticDriver&) = delete;
  ElasticDriver& operator=(const ElasticDriver&) = delete;

  void on(const event::RankExited& exit, Time now);
  void on(const event::RankFroze& froze, Time now);
  void on(const event::AgentEnded& ended, Time now);
  void on(const event::StartFailed& failed, Time now);
  void on(const event::HostsListed& listed, Time now);
  void on(const server_event::Arrived& arrived, Time now);
  void on(const server_event::Withdrew& withdrew, Time now);
  void on(const server_event::Failed& failed, Time now);
  void on(const server_event::HoldsState& report, Time now);

  // Call it after every event. A result ends the job: it is the reason, or empty if training is
  // done.
  std::optional<std::string> reconcile(Time now);
  std::optional<Time> next_deadline() const;
  // Whether we told the worker to leave, so that its exit is no failure.
  bool was_dismissed(int worker) const;
  const std::set<int>& killed_after_dismissal() const {
    return slot_filler_.killed_after_dismissal();
  }

 private:
  // Null unless the worker is running and was not told to leave.
  ElasticWorker* find(int worker);
  // Whether this worker's failure would be reported as the job's, if the job ended now.
  bool counts(const ElasticWorker& entry) const;
  void count_failure(int worker, const std::string& line, Time now);
  void lose_host(int host, const std::string& line, Time now);
  void replace(int worker, const std::string& line, Time now);
  void end_late_starters(Time now);
  std::optional<Time> earliest_start_deadline() const;
  bool wind_down(Time now);
  void say(std::string_view text) { actions_->push_back(remark(text)); }

  ElasticRules rules_;
  WorkerTable* worker_table_;
  FailureAnalyzer* analyzer_;
  Actions* actions_;
  SlotFiller slot_filler_;
  GenerationPlanner planner_;

  bool has_hosts_ = false;
  bool is_finishing_ = false;
  // Consecutive generations that failed with no commit and no lost worker.
  int failed_generations_ = 0;
  std::optional<std::string> dead_end_;
};

}  // namespace hvd::launcher
