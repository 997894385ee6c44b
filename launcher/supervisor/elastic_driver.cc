#include "launcher/supervisor/elastic_driver.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

namespace hvd::launcher {
namespace {

using enum ElasticWorker::Stage;

constexpr int kMaxFailedGenerations = 3;

}  // namespace

ElasticDriver::ElasticDriver(const ElasticRules& rules, Clock::duration grace,
                             WorkerTable& worker_table, FailureAnalyzer& analyzer, Actions& actions)
    : rules_(rules),
      worker_table_(&worker_table),
      analyzer_(&analyzer),
      actions_(&actions),
      slot_filler_(rules, grace, worker_table, actions),
      planner_(rules, worker_table, slot_filler_, actions) {}

void ElasticDriver::on(const event::RankExited& exit, Time now) {
  if (const ElasticWorker* entry = find(exit.worker)) {
    if (counts(*entry)) analyzer_->note(exit);
    const bool is_done = exit.status.is_success() && counts(*entry);
    const std::string line = worker_table_->describe(exit.worker) + " " + exit.status.describe();
    if (entry->was_member) planner_.note_break();
    slot_filler_.forget(exit.worker);
    is_finishing_ |= is_done;
    if (!is_done) count_failure(exit.worker, line, now);
  }
  slot_filler_.forget(exit.worker);
  worker_table_->remove_worker(exit.worker);
}

void ElasticDriver::on(const event::RankFroze& froze, Time now) {
  const ElasticWorker* entry = find(froze.worker);
  if (entry == nullptr) return;
  if (counts(*entry)) analyzer_->note(froze);
  replace(froze.worker, worker_table_->describe(froze.worker) + " " + froze.how, now);
}

void ElasticDriver::on(const event::AgentEnded& ended, Time now) {
  if (!worker_table_->live_hosts().contains(ended.host)) return;
  if (ended.error.empty() && worker_table_->running_on(ended.host).empty()) {
    return lose_host(ended.host, "", now);
  }
  const bool is_failure = std::ranges::any_of(
      worker_table_->running_on(ended.host),
      [this](int worker) { return find(worker) != nullptr && counts(*find(worker)); });
  lose_host(ended.host,
            is_failure ? analyzer_->note(ended) : FailureAnalyzer(*worker_table_).note(ended), now);
}

void ElasticDriver::on(const event::StartFailed& failed, Time now) {
  if (!worker_table_->live_hosts().contains(failed.host)) return;
  if (failed.error.empty()) return lose_host(failed.host, "", now);
  const std::string line = fmt::format("cannot start ranks on {}: {}",
                                       worker_table_->host_name(failed.host), failed.error);
  if (planner_.count() == 0) analyzer_->note_cause(line);
  lose_host(failed.host, line, now);
}

void ElasticDriver::on(const event::HostsListed& listed, Time /*now*/) {
  slot_filler_.list_hosts(listed.hosts);
  has_hosts_ = true;
}

void ElasticDriver::on(const server_event::Arrived& arrived, Time now) {
  ElasticWorker* entry = find(arrived.worker);
  if (entry == nullptr) {
    actions_->emplace_back(action::Dismiss{arrived.worker, "the job has gone on without it"});
    return;
  }
  entry->stage = kWaiting;
  entry->since = now;
}

// A former member is then waited for, as if it had not yet called init.
void ElasticDriver::on(const server_event::Withdrew& withdrew, Time now) {
  ElasticWorker* entry = find(withdrew.worker);
  if (entry == nullptr) return;
  entry->stage = entry->was_member ? kMember : kStarting;
  entry->since = now;
}

void ElasticDriver::on(const server_event::Failed& failed, Time now) {
  planner_.note_break();
  if (failed.fault == Fault::kLink) {
    // The two hosts would only fail again, so blacklist the one that joined later.
    analyzer_->note_cause(failed.cause);
    const std::string& host = worker_table_->host_name_of(failed.workers.back());
    say(fmt::format("{}; {}", failed.cause, slot_filler_.ban(host, now)));
  } else if (failed.fault == Fault::kStall || failed.fault == Fault::kVanished) {
    analyzer_->note_cause(failed.cause);
    if (failed.workers.empty()) dead_end_ = "a reset cannot mend a deadlock";
    for (const int worker : failed.workers) replace(worker, failed.cause, now);
  } else if (failed.fault == Fault::kReported) {
    analyzer_->note_error(failed.cause);
    if (++failed_generations_ < kMaxFailedGenerations) return say(failed.cause);
    failed_generations_ = 0;
    analyzer_->note_cause(failed.cause);
    const bool has_link = failed.workers.size() > 1;
    const int newest =
        std::ranges::max(has_link ? failed.workers : planner_.members(), {},
                         [this](int worker) { return (*worker_table_)[worker].rank; });
    say(fmt::format(
        "{}. The job has failed {} times with no commit between, so {} is suspected; {}",
        failed.cause, kMaxFailedGenerations,
        has_link ? "the newest host that cannot connect" : "its newest host",
        slot_filler_.ban(worker_table_->host_name_of(newest), now)));
  }
}

void ElasticDriver::on(const server_event::HoldsState& report, Time /*now*/) {
  ElasticWorker* entry = find(report.worker);
  if (entry == nullptr) return;
  entry->holds_state = true;
  planner_.note_state_report();
  if (!report.has_committed) return;
  slot_filler_.note_commit(report.worker);
  failed_generations_ = 0;
}

std::optional<std::string> ElasticDriver::reconcile(Time now) {
  if (dead_end_) return dead_end_;
  if (!has_hosts_) return std::nullopt;
  if (is_finishing_) return wind_down(now) ? std::optional("") : std::nullopt;
  end_late_starters(now);
  const int needed = std::max(rules_.start_count, rules_.min_count);
  slot_filler_.reconcile(worker_table_->worker_count() > 0 || slot_filler_.usable_slots() >= needed,
                         now);
  const int generations = planner_.count();
  auto outcome = planner_.advance(now);
  if (planner_.count() > generations) analyzer_->forget();
  return outcome;
}

std::optional<Time> ElasticDriver::next_deadline() const {
  std::optional<Time> next = slot_filler_.next_deadline();
  if (is_finishing_) return next;
  for (const auto& time : {planner_.next_deadline(), earliest_start_deadline()}) {
    if (time) next = std::min(next.value_or(*time), *time);
  }
  return next;
}

bool ElasticDriver::was_dismissed(int worker) const {
  const auto entry = slot_filler_.workers().find(worker);
  return entry == slot_filler_.workers().end() || entry->second.stage == kLeaving;
}

ElasticWorker* ElasticDriver::find(int worker) {
  return was_dismissed(worker) ? nullptr : &slot_filler_.workers().at(worker);
}

bool ElasticDriver::counts(const ElasticWorker& entry) const {
  return entry.was_member || planner_.count() == 0;
}

void ElasticDriver::count_failure(int worker, const std::string& line, Time now) {
  if (is_finishing_) return;
  if (slot_filler_.allow_retry(worker)) return say(line + "; starting another in its place");
  say(fmt::format("{}. That slot has failed three times with no commit between; {}", line,
                  slot_filler_.ban(worker_table_->host_name_of(worker), now)));
}

// An empty `line` means that the host was retired on purpose.
void ElasticDriver::lose_host(int host, const std::string& line, Time now) {
  for (const int worker : worker_table_->running_on(host)) {
    if (const ElasticWorker* entry = find(worker); entry != nullptr && entry->was_member)
      planner_.note_break();
  }
  slot_filler_.forget_host(host);
  worker_table_->remove_host(host);
  if (line.empty()) return;
  say(fmt::format("{}; {}", line, slot_filler_.ban(worker_table_->host_name(host), now)));
}

void ElasticDriver::replace(int worker, const std::string& line, Time now) {
  const ElasticWorker* entry = find(worker);
  if (entry == nullptr) return;
  if (entry->was_member) planner_.note_break();
  slot_filler_.kill(worker, now);
  count_failure(worker, line, now);
}

void ElasticDriver::end_late_starters(Time now) {
  if (!rules_.start_limit) return;
  for (const auto& [worker, entry] : slot_filler_.workers()) {
    if (entry.stage != kStarting || now < entry.since + *rules_.start_limit) continue;
    on(event::RankFroze{worker,
                        fmt::format("has not called init within the --start-timeout of {} s",
                                    rules_.start_limit->count())},
       now);
  }
}

std::optional<Time> ElasticDriver::earliest_start_deadline() const {
  std::optional<Time> earliest;
  for (const auto& [worker, entry] : slot_filler_.workers()) {
    if (entry.stage != kStarting || !rules_.start_limit) continue;
    earliest = std::min(earliest.value_or(Time::max()), entry.since + *rules_.start_limit);
  }
  return earliest;
}

// Lets the members finish, and dismisses the other workers. Returns whether all members have
// finished.
bool ElasticDriver::wind_down(Time now) {
  bool has_members = false;
  for (const auto& [worker, entry] : slot_filler_.workers()) {
    // Before the first generation, starting workers count too, since the program may never call
    // init.
    const bool is_at_work = entry.stage == kMember || (entry.stage == kStarting && counts(entry));
    has_members |= is_at_work;
    if (!is_at_work)
      slot_filler_.dismiss(worker, "another worker has finished, which ends the job", now);
  }
  slot_filler_.reconcile(/*may_start=*/false, now);
  return !has_members;
}

}  // namespace hvd::launcher
