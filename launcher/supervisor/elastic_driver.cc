#include "launcher/supervisor/elastic_driver.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

namespace hvd::launcher {
namespace {

using enum Hand::Stage;

constexpr int kMaxBarrenGenerations = 3;

}  // namespace

ElasticDriver::ElasticDriver(const ElasticRules& rules, Clock::duration grace, Crew& crew,
                             Blame& blame, Actions& actions)
    : rules_(rules),
      crew_(&crew),
      blame_(&blame),
      actions_(&actions),
      staffing_(rules, grace, crew, actions),
      muster_(rules, crew, staffing_, actions) {}

void ElasticDriver::on(const event::RankExited& exit, Time now) {
  if (const Hand* hand = find(exit.worker)) {
    if (counts(*hand)) blame_->note(exit);
    const bool is_done = exit.status.is_success() && counts(*hand);
    const std::string line = crew_->describe(exit.worker) + " " + exit.status.describe();
    if (hand->is_veteran) muster_.note_break();
    staffing_.forget(exit.worker);
    is_finishing_ |= is_done;
    if (!is_done) count_failure(exit.worker, line, now);
  }
  staffing_.forget(exit.worker);
  crew_->remove_worker(exit.worker);
}

void ElasticDriver::on(const event::RankFroze& froze, Time now) {
  const Hand* hand = find(froze.worker);
  if (hand == nullptr) return;
  if (counts(*hand)) blame_->note(froze);
  replace(froze.worker, crew_->describe(froze.worker) + " " + froze.how, now);
}

void ElasticDriver::on(const event::AgentEnded& ended, Time now) {
  if (!crew_->live_hosts().contains(ended.host)) return;
  if (ended.error.empty() && crew_->running_on(ended.host).empty()) {
    return lose_host(ended.host, "", now);
  }
  const bool is_failure = std::ranges::any_of(crew_->running_on(ended.host), [this](int worker) {
    return find(worker) != nullptr && counts(*find(worker));
  });
  lose_host(ended.host, is_failure ? blame_->note(ended) : Blame(*crew_).note(ended), now);
}

void ElasticDriver::on(const event::StartFailed& failed, Time now) {
  if (!crew_->live_hosts().contains(failed.host)) return;
  if (failed.error.empty()) return lose_host(failed.host, "", now);
  const std::string line =
      fmt::format("cannot start ranks on {}: {}", crew_->host_name(failed.host), failed.error);
  if (muster_.count() == 0) blame_->note_cause(line);
  lose_host(failed.host, line, now);
}

void ElasticDriver::on(const event::HostsListed& listed, Time /*now*/) {
  staffing_.list_hosts(listed.hosts);
  has_hosts_ = true;
}

void ElasticDriver::on(const news::Arrived& arrived, Time now) {
  Hand* hand = find(arrived.worker);
  if (hand == nullptr) {
    actions_->emplace_back(action::Dismiss{arrived.worker, "the job has gone on without it"});
    return;
  }
  hand->stage = kWaiting;
  hand->since = now;
}

// A former member is then waited for, as if it had not yet called init.
void ElasticDriver::on(const news::Withdrew& withdrew, Time now) {
  Hand* hand = find(withdrew.worker);
  if (hand == nullptr) return;
  hand->stage = hand->is_veteran ? kMember : kStarting;
  hand->since = now;
}

void ElasticDriver::on(const news::Failed& failed, Time now) {
  muster_.note_break();
  if (failed.fault == Fault::kLink) {
    // The two hosts would only fail again, so blacklist the one that joined later.
    blame_->note_cause(failed.cause);
    const std::string& host = crew_->host_name_of(failed.workers.back());
    say(fmt::format("{}; {}", failed.cause, staffing_.ban(host, now)));
  } else if (failed.fault == Fault::kStall || failed.fault == Fault::kVanished) {
    blame_->note_cause(failed.cause);
    if (failed.workers.empty()) dead_end_ = "a reset cannot mend a deadlock";
    for (const int worker : failed.workers) replace(worker, failed.cause, now);
  } else if (failed.fault == Fault::kReported) {
    blame_->note_error(failed.cause);
    if (++barren_generations_ < kMaxBarrenGenerations) return say(failed.cause);
    barren_generations_ = 0;
    blame_->note_cause(failed.cause);
    const bool has_link = failed.workers.size() > 1;
    const int newest = std::ranges::max(has_link ? failed.workers : muster_.members(), {},
                                        [this](int worker) { return (*crew_)[worker].rank; });
    say(fmt::format(
        "{}. The job has failed {} times with no commit between, so {} is suspected; {}",
        failed.cause, kMaxBarrenGenerations,
        has_link ? "the newest host that cannot connect" : "its newest host",
        staffing_.ban(crew_->host_name_of(newest), now)));
  }
}

void ElasticDriver::on(const news::HoldsState& report, Time /*now*/) {
  Hand* hand = find(report.worker);
  if (hand == nullptr) return;
  hand->holds_state = true;
  muster_.note_state_report();
  if (!report.has_committed) return;
  staffing_.note_commit(report.worker);
  barren_generations_ = 0;
}

std::optional<std::string> ElasticDriver::reconcile(Time now) {
  if (dead_end_) return dead_end_;
  if (!has_hosts_) return std::nullopt;
  if (is_finishing_) return wind_down(now) ? std::optional("") : std::nullopt;
  end_late_starters(now);
  const int needed = std::max(rules_.start_count, rules_.min_count);
  staffing_.reconcile(crew_->worker_count() > 0 || staffing_.usable_slots() >= needed, now);
  const int generations = muster_.count();
  auto outcome = muster_.advance(now);
  if (muster_.count() > generations) blame_->forget();
  return outcome;
}

std::optional<Time> ElasticDriver::next_deadline() const {
  std::optional<Time> next = staffing_.next_deadline();
  if (is_finishing_) return next;
  for (const auto& time : {muster_.next_deadline(), earliest_start_deadline()}) {
    if (time) next = std::min(next.value_or(*time), *time);
  }
  return next;
}

bool ElasticDriver::has_written_off(int worker) const {
  const auto hand = staffing_.hands().find(worker);
  return hand == staffing_.hands().end() || hand->second.stage == kLeaving;
}

Hand* ElasticDriver::find(int worker) {
  return has_written_off(worker) ? nullptr : &staffing_.hands().at(worker);
}

bool ElasticDriver::counts(const Hand& hand) const {
  return hand.is_veteran || muster_.count() == 0;
}

void ElasticDriver::count_failure(int worker, const std::string& line, Time now) {
  if (is_finishing_) return;
  if (staffing_.pardon(worker)) return say(line + "; starting another in its place");
  say(fmt::format("{}. That slot has failed three times with no commit between; {}", line,
                  staffing_.ban(crew_->host_name_of(worker), now)));
}

// An empty `line` means that the host was retired on purpose.
void ElasticDriver::lose_host(int host, const std::string& line, Time now) {
  for (const int worker : crew_->running_on(host)) {
    if (const Hand* hand = find(worker); hand != nullptr && hand->is_veteran) muster_.note_break();
  }
  staffing_.forget_host(host);
  crew_->remove_host(host);
  if (line.empty()) return;
  say(fmt::format("{}; {}", line, staffing_.ban(crew_->host_name(host), now)));
}

void ElasticDriver::replace(int worker, const std::string& line, Time now) {
  const Hand* hand = find(worker);
  if (hand == nullptr) return;
  if (hand->is_veteran) muster_.note_break();
  staffing_.kill(worker, now);
  count_failure(worker, line, now);
}

void ElasticDriver::end_late_starters(Time now) {
  if (!rules_.start_limit) return;
  for (const auto& [worker, hand] : staffing_.hands()) {
    if (hand.stage != kStarting || now < hand.since + *rules_.start_limit) continue;
    on(event::RankFroze{worker,
                        fmt::format("has not called init within the --start-timeout of {} s",
                                    rules_.start_limit->count())},
       now);
  }
}

std::optional<Time> ElasticDriver::earliest_start_deadline() const {
  std::optional<Time> earliest;
  for (const auto& [worker, hand] : staffing_.hands()) {
    if (hand.stage != kStarting || !rules_.start_limit) continue;
    earliest = std::min(earliest.value_or(Time::max()), hand.since + *rules_.start_limit);
  }
  return earliest;
}

// Lets the members finish, and dismisses the other workers. Returns whether all members have
// finished.
bool ElasticDriver::wind_down(Time now) {
  bool has_members = false;
  for (const auto& [worker, hand] : staffing_.hands()) {
    // Before the first generation, starting workers count too, since the program may never call
    // init.
    const bool is_at_work = hand.stage == kMember || (hand.stage == kStarting && counts(hand));
    has_members |= is_at_work;
    if (!is_at_work)
      staffing_.send_away(worker, "another worker has finished, which ends the job", now);
  }
  staffing_.reconcile(/*may_start=*/false, now);
  return !has_members;
}

}  // namespace hvd::launcher
