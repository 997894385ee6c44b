// The part of the Supervisor that lets an elastic job recover from failures.
#pragma once

#include <optional>
#include <string>

#include "launcher/supervisor/blame.h"
#include "launcher/supervisor/muster.h"
#include "launcher/supervisor/staffing.h"

namespace hvd::launcher {

class ElasticDriver {
 public:
  // `blame` holds the first failure since the latest generation formed.
  ElasticDriver(const ElasticRules& rules, Clock::duration grace, Crew& crew, Blame& blame,
                Actions& actions);
  ElasticDriver(const ElasticDriver&) = delete;
  ElasticDriver& operator=(const ElasticDriver&) = delete;

  void on(const event::RankExited& exit, Time now);
  void on(const event::RankFroze& froze, Time now);
  void on(const event::AgentEnded& ended, Time now);
  void on(const event::StartFailed& failed, Time now);
  void on(const event::HostsListed& listed, Time now);
  void on(const news::Arrived& arrived, Time now);
  void on(const news::Withdrew& withdrew, Time now);
  void on(const news::Failed& failed, Time now);
  void on(const news::HoldsState& report, Time now);

  // Call it after every event. A result ends the job: it is the reason, or empty if training is
  // done.
  std::optional<std::string> reconcile(Time now);
  std::optional<Time> next_deadline() const;
  // Whether we told the worker to leave, so that its exit is no failure.
  bool has_written_off(int worker) const;

 private:
  // Null unless the worker is running and was not told to leave.
  Hand* find(int worker);
  // Whether this worker's failure would be reported as the job's, if the job ended now.
  bool counts(const Hand& hand) const;
  void count_failure(int worker, const std::string& line, Time now);
  void lose_host(int host, const std::string& line, Time now);
  void replace(int worker, const std::string& line, Time now);
  void end_late_starters(Time now);
  std::optional<Time> earliest_start_deadline() const;
  bool wind_down(Time now);
  void say(std::string_view text) { actions_->push_back(remark(text)); }

  ElasticRules rules_;
  Crew* crew_;
  Blame* blame_;
  Actions* actions_;
  Staffing staffing_;
  Muster muster_;

  bool has_hosts_ = false;
  bool is_finishing_ = false;
  // Consecutive generations that failed with no commit and no lost worker.
  int barren_generations_ = 0;
  std::optional<std::string> dead_end_;
};

}  // namespace hvd::launcher
