#include "launcher/supervisor/generation_planner.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <set>
#include <utility>

namespace hvd::launcher {
namespace {

using enum ElasticWorker::Stage;

// New workers join together to save resets, but a slow one delays the others only this long.
constexpr std::chrono::seconds kStragglerWait{10};
constexpr std::chrono::seconds kReminderPeriod{60};
constexpr std::size_t kMaxHostsNamed = 8;

constexpr std::string_view kStateIsLost =
    "No hosts from previous set remaining: no worker that holds the job's state is left";

std::string describe_hosts(const WorkerTable& worker_table, const std::vector<int>& workers) {
  std::vector<std::string> hosts;
  for (auto first = workers.begin(); first != workers.end();) {
    if (hosts.size() == kMaxHostsNamed) return fmt::format("{}, ...", fmt::join(hosts, ", "));
    const auto end = std::find_if(first, workers.end(), [&](int worker) {
      return worker_table[worker].host != worker_table[*first].host;
    });
    hosts.push_back(fmt::format("{}:{}", worker_table.host_name_of(*first), end - first));
    first = end;
  }
  return fmt::format("{}", fmt::join(hosts, ", "));
}

}  // namespace

GenerationPlanner::GenerationPlanner(const ElasticRules& rules, WorkerTable& worker_table,
                                     SlotFiller& slot_filler, Actions& actions)
    : rules_(rules), worker_table_(&worker_table), slot_filler_(&slot_filler), actions_(&actions) {}

std::optional<std::string> GenerationPlanner::advance(Time now) {
  deadline_.reset();
  WorkerGroups groups = group_workers();
  if (!should_admit_newcomers(groups, now)) groups.newcomers.clear();
  if (groups.members > 0) {
    announce_changes(groups);
    if (!groups.survivors.empty()) report_late_workers(now);
    return std::nullopt;
  }
  const bool is_first = count_ == 0;
  if (!is_first && !groups.has_holder) return std::string(kStateIsLost);
  if (std::cmp_less(groups.survivors.size() + groups.newcomers.size(), rules_.min_count)) {
    return await_slots(now);
  }
  if (!is_first && !groups.has_wanted_holder) return std::string(kStateIsLost);
  return form(groups, now);
}

GenerationPlanner::WorkerGroups GenerationPlanner::group_workers() const {
  WorkerGroups groups;
  for (const auto& [worker, entry] : slot_filler_->workers()) {
    const bool holds_state = entry.holds_state || (entry.was_member && !is_state_reported_);
    groups.has_holder |= holds_state;
    groups.has_wanted_holder |= holds_state && entry.is_wanted;
    if (entry.stage == kMember) {
      ++groups.members;
      groups.has_unwanted_member |= !entry.is_wanted;
    } else if (entry.stage == kStarting) {
      ++groups.starting;
    } else if (entry.is_wanted && entry.was_member) {
      groups.survivors.push_back(worker);
    } else if (entry.is_wanted) {
      groups.newcomers.push_back(worker);
      groups.first_arrival = std::min(groups.first_arrival.value_or(entry.since), entry.since);
    }
  }
  return groups;
}

bool GenerationPlanner::should_admit_newcomers(const WorkerGroups& groups, Time now) {
  if (groups.starting == 0 || announced_.has_additions) return true;
  if (count_ == 0 || !groups.first_arrival) return false;
  const Time due = *groups.first_arrival + kStragglerWait;
  if (now < due) wake_at(due);
  return now >= due;
}

void GenerationPlanner::announce_changes(const WorkerGroups& groups) {
  // A list with none of the job's hosts may be garbage that looks like host names. So the members
  // carry on until enough workers have really started on the new hosts.
  const bool is_believed = groups.has_wanted_holder || slot_filler_->listed().empty() ||
                           std::cmp_greater_equal(groups.newcomers.size(), rules_.min_count);
  if (!is_believed) return;
  const action::TellOfChange change{announced_.has_removals || groups.has_unwanted_member,
                                    announced_.has_additions || !groups.newcomers.empty()};
  if (std::exchange(announced_, change) != change) actions_->emplace_back(change);
}

std::optional<std::string> GenerationPlanner::await_slots(Time now) {
  const bool has_begun = worker_table_->worker_count() > 0;
  const int needed = has_begun ? rules_.min_count : std::max(rules_.start_count, rules_.min_count);
  const std::int64_t usable = slot_filler_->usable_slots();
  if (usable >= needed) {
    slot_deadline_.reset();
    report_late_workers(now);
    return std::nullopt;
  }
  const std::vector<Host>& listed = slot_filler_->listed();
  if (count_ == 0 && usable == 0 && !listed.empty()) return "every host is blacklisted";
  const std::string shortage = fmt::format("{} slots: the usable hosts have {}", needed, usable);
  if (!slot_deadline_) {
    slot_deadline_ = now + rules_.slot_timeout;
    say(fmt::format("waiting up to {} s for {}", rules_.slot_timeout.count(), shortage));
  }
  wake_at(*slot_deadline_);
  if (now < *slot_deadline_) return std::nullopt;
  return fmt::format("Timed out waiting {} s for {}. To wait longer, raise --elastic-timeout",
                     rules_.slot_timeout.count(), shortage);
}

// A live worker is waited for without limit, so remind the user of it regularly.
void GenerationPlanner::report_late_workers(Time now) {
  if (!next_reminder_) next_reminder_ = now + kReminderPeriod;
  if (now >= *next_reminder_) {
    next_reminder_ = now + kReminderPeriod;
    std::map<ElasticWorker::Stage, std::set<int>> workers;
    for (const auto& [worker, entry] : slot_filler_->workers()) workers[entry.stage].insert(worker);
    const std::set<int>& late = workers[workers.contains(kMember) ? kMember : kStarting];
    if (!late.empty() && workers.contains(kWaiting)) {
      say(fmt::format("still waiting for {} to call init", worker_table_->describe_ranks(late)));
    }
  }
  wake_at(*next_reminder_);
}

std::optional<std::string> GenerationPlanner::form(const WorkerGroups& groups, Time now) {
  std::map<int, ElasticWorker>& workers = slot_filler_->workers();
  const bool only_refills =
      !is_broken_ && groups.survivors.size() == members_.size() && !groups.newcomers.empty() &&
      std::ranges::all_of(groups.newcomers, [&](int each) { return workers[each].is_replacement; });
  const bool is_reset = count_ > 0 && !only_refills;
  if (is_reset && resets_++ == rules_.reset_limit) {
    return fmt::format("the job has exceeded limit {} on resets, which --reset-limit sets",
                       resets_ - 1);
  }

  members_ = rank_order(groups);
  for (int rank = 0; const int worker : members_) {
    ElasticWorker& entry = workers[worker];
    entry = {.stage = kMember,
             .since = now,
             .was_member = true,
             .holds_state = entry.holds_state || count_ == 0};
    worker_table_->set_rank(worker, rank++);
  }
  for (auto& [worker, entry] : workers) {
    if (entry.stage == kMember) continue;
    entry.is_replacement |= is_reset;
    if (!entry.is_wanted) slot_filler_->dismiss(worker, "its slot is no longer in use", now);
  }
  actions_->emplace_back(action::Form{members_});
  if (count_++ > 0) {
    say(fmt::format("the job goes on at size {}, on {}", members_.size(),
                    describe_hosts(*worker_table_, members_)));
  }
  announced_ = {};
  is_broken_ = false;
  slot_deadline_ = next_reminder_ = std::nullopt;
  return advance(now);  // Sets the deadline for new workers that were left out.
}

// A host's ranks are consecutive, and hosts and ranks keep their order. Rank 0 must hold the state.
std::vector<int> GenerationPlanner::rank_order(const WorkerGroups& groups) const {
  const std::map<int, ElasticWorker>& workers = slot_filler_->workers();
  std::vector<int> order = groups.survivors;
  std::ranges::sort(order, {}, [&](int worker) {
    return std::pair(!workers.at(worker).holds_state, (*worker_table_)[worker].rank);
  });
  std::map<std::string, std::size_t> listed_place;
  for (const Host& host : slot_filler_->listed())
    listed_place.emplace(host.name, listed_place.size());
  std::vector<int> newcomers = groups.newcomers;
  std::ranges::sort(newcomers, {}, [&](int worker) {
    return std::pair(listed_place.at(worker_table_->host_name_of(worker)),
                     (*worker_table_)[worker].local_rank);
  });
  order.insert(order.end(), newcomers.begin(), newcomers.end());

  std::map<int, std::size_t> host_place;
  for (const int worker : order)
    host_place.emplace((*worker_table_)[worker].host, host_place.size());
  std::ranges::stable_sort(
      order, {}, [&](int worker) { return host_place.at((*worker_table_)[worker].host); });
  return order;
}

void GenerationPlanner::wake_at(Time time) { deadline_ = std::min(deadline_.value_or(time), time); }

}  // namespace hvd::launcher
