// Decides when an elastic job forms its next generation, and from which workers.
//
// Survivors never wait for a new worker that they can do without. It starts in the background, and
// they are told about it only once it waits in init.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "launcher/supervisor/slot_filler.h"

namespace hvd::launcher {

class GenerationPlanner {
 public:
  GenerationPlanner(const ElasticRules& rules, WorkerTable& worker_table, SlotFiller& slot_filler,
                    Actions& actions);

  // Returns a reason if the job cannot go on.
  std::optional<std::string> advance(Time now);
  // Call it when the latest generation has lost a member, or has failed.
  void note_break() { is_broken_ = true; }
  // Call it when a worker reports that it holds the state. Until then, all former members are
  // assumed to.
  void note_state_report() { is_state_reported_ = true; }

  int count() const { return count_; }
  const std::vector<int>& members() const { return members_; }
  std::optional<Time> next_deadline() const { return deadline_; }

 private:
  // The running workers, grouped by their role in the next generation.
  struct WorkerGroups {
    int members = 0;
    int starting = 0;
    bool has_holder = false;
    bool has_wanted_holder = false;
    bool has_unwanted_member = false;
    std::vector<int> survivors;  // Workers that are wanted and wait in init.
    std::vector<int> newcomers;  // As above.
    std::optional<Time> first_arrival;
  };

  WorkerGroups group_workers() const;
  bool should_admit_newcomers(const WorkerGroups& groups, Time now);
  void announce_changes(const WorkerGroups& groups);
  std::optional<std::string> await_slots(Time now);
  void report_late_workers(Time now);
  std::optional<std::string> form(const WorkerGroups& groups, Time now);
  std::vector<int> rank_order(const WorkerGroups& groups) const;
  void say(std::string_view text) { actions_->push_back(remark(text)); }
  void wake_at(Time time);

  ElasticRules rules_;
  WorkerTable* worker_table_;
  SlotFiller* slot_filler_;
  Actions* actions_;

  int count_ = 0;
  int resets_ = 0;
  std::vector<int> members_;  // The members of the latest generation, by rank.
  action::TellOfChange announced_;
  bool is_broken_ = false;
  bool is_state_reported_ = false;
  std::optional<Time> slot_deadline_;
  std::optional<Time> next_reminder_;
  std::optional<Time> deadline_;
};

}  // namespace hvd::launcher
