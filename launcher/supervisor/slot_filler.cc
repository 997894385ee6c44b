#include "launcher/supervisor/slot_filler.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <csignal>
#include <unordered_map>

namespace hvd::launcher {

// The random part keeps hosts that failed together from coming back together.
std::optional<Clock::duration> Blacklist::ban(const std::string& host, Time now) {
  ends_[host] = Time::max();
  if (!cooldown_seconds_) return std::nullopt;
  const auto [least, most] = *cooldown_seconds_;
  const double seconds = std::ldexp(least, ++ban_counts_[host]) +
                         std::uniform_real_distribution<double>(0, least)(random_);
  const auto cooldown = std::chrono::duration_cast<Clock::duration>(
      std::chrono::duration<double>(std::min<double>(seconds, most)));
  ends_[host] = now + cooldown;
  return cooldown;
}

void Blacklist::release(Time now) {
  std::erase_if(ends_, [now](const auto& ban) { return ban.second <= now; });
}

std::optional<Time> Blacklist::next_release() const {
  Time next = Time::max();
  for (const auto& [host, end] : ends_) next = std::min(next, end);
  return next == Time::max() ? std::nullopt : std::optional(next);
}

namespace {

using enum ElasticWorker::Stage;

constexpr int kFailuresPerBan = 3;

}  // namespace

SlotFiller::SlotFiller(const ElasticRules& rules, Clock::duration grace, WorkerTable& worker_table,
                       Actions& actions)
    : max_count_(rules.max_count),
      grace_(grace),
      worker_table_(&worker_table),
      actions_(&actions),
      blacklist_(rules.cooldown_seconds, rules.seed) {}

void SlotFiller::list_hosts(std::vector<Host> hosts) {
  std::unordered_map<std::string, std::size_t> places;
  for (const Host& host : listed_) places.emplace(host.name, places.size());
  std::ranges::stable_sort(hosts, {}, [&](const Host& host) {
    const auto place = places.find(host.name);
    return place == places.end() ? places.size() : place->second;
  });
  listed_ = std::move(hosts);
}

void SlotFiller::reconcile(bool may_start, Time now) {
  blacklist_.release(now);
  const std::set<Slot> slots = choose_slots();
  for (auto& [worker, entry] : workers_) {
    // A worker that holds the state stays until others take it over, since its host may be listed
    // again.
    if (!entry.is_wanted && entry.stage != kMember && !entry.holds_state) {
      dismiss(worker, "its slot is no longer in use", now);
    }
  }
  std::erase_if(kill_times_, [&](const auto& due) {
    const auto& [worker, time] = due;
    if (!workers_.contains(worker)) return true;
    if (now < time) return false;
    actions_->emplace_back(action::EndRank{worker, SIGKILL});
    if (time > workers_.at(worker).since) {
      killed_after_dismissal_.insert(worker);
      actions_->push_back(remark(fmt::format(
          "killed {}, which had not exited {} s after its dismissal. To allow more time, raise "
          "--grace-period",
          worker_table_->describe(worker),
          std::chrono::round<std::chrono::seconds>(grace_).count())));
    }
    return true;
  });
  if (may_start) fill(slots, now);
  retire_idle_agents(slots);
}

// Running workers keep their slots, those with the state first. Further slots follow the order of
// the list.
std::set<SlotFiller::Slot> SlotFiller::choose_slots() {
  std::unordered_map<std::string, int> usable;
  for (const Host& host : listed_) usable[host.name] = is_banned(host.name) ? 0 : host.slots;
  std::set<Slot> slots;
  const auto has_room = [&] { return std::ssize(slots) < max_count_; };
  for (const bool holds_state : {true, false}) {
    for (auto& [worker, entry] : workers_) {
      if (entry.holds_state != holds_state) continue;
      const Slot slot = slot_of(worker);
      entry.is_wanted = entry.stage != kLeaving && slot.second < usable[slot.first] && has_room();
      if (entry.is_wanted) slots.insert(slot);
    }
  }
  for (const Host& host : listed_) {
    for (int local = 0; local < usable[host.name] && has_room(); ++local)
      slots.emplace(host.name, local);
  }
  return slots;
}

void SlotFiller::fill(const std::set<Slot>& slots, Time now) {
  // A worker that is exiting still occupies its slot's memory and GPU.
  std::set<Slot> vacant = slots;
  for (const auto& [worker, entry] : workers_) vacant.erase(slot_of(worker));
  if (vacant.empty()) return;

  // Until a worker has joined, its variables hold the rank that it would have with all slots
  // filled.
  std::vector<Host> hosts;
  for (const Host& host : listed_) {
    const auto after = slots.upper_bound({host.name, kMaxRanks});
    if (after == slots.begin() || std::prev(after)->first != host.name) continue;
    hosts.push_back({host.name, std::prev(after)->second + 1, host.user});
  }
  const auto size = static_cast<int>(total_slots(hosts));
  for (const HostLayout& host : place_ranks(hosts, size)) {
    action::StartRanks start{.layout = host, .job_size = size};
    for (const Placement& place : host.ranks) {
      const Slot slot{host.name, place.local_rank};
      if (!vacant.contains(slot)) continue;
      if (!agents_.contains(host.name)) agents_[host.name] = worker_table_->add_host(host.name);
      start.host = agents_[host.name];
      const int worker = worker_table_->add_worker(start.host, place.local_rank, place.rank);
      workers_[worker] = {.since = now, .is_replacement = failures_.contains(slot)};
      start.new_workers.push_back({worker, place.local_rank});
    }
    if (!start.new_workers.empty()) actions_->emplace_back(std::move(start));
  }
}

void SlotFiller::retire_idle_agents(const std::set<Slot>& slots) {
  std::erase_if(agents_, [&](const auto& agent) {
    const auto& [name, host] = agent;
    const auto next = slots.lower_bound({name, 0});
    const bool is_idle =
        worker_table_->running_on(host).empty() && (next == slots.end() || next->first != name);
    if (is_idle) actions_->emplace_back(action::RetireHost{host});
    return is_idle;
  });
}

void SlotFiller::forget_host(int host) {
  std::erase_if(workers_,
                [&](const auto& entry) { return (*worker_table_)[entry.first].host == host; });
  std::erase_if(agents_, [host](const auto& agent) { return agent.second == host; });
}

void SlotFiller::dismiss(int worker, const std::string& reason, Time now) {
  ElasticWorker& entry = workers_.at(worker);
  if (entry.stage == kLeaving) return;
  if (entry.stage == kWaiting) {
    actions_->emplace_back(action::Dismiss{worker, reason});
  } else {
    actions_->emplace_back(action::EndRank{worker, SIGTERM});
  }
  entry = {.stage = kLeaving, .since = now, .is_wanted = false};
  kill_times_[worker] = now + grace_;
}

void SlotFiller::kill(int worker, Time now) {
  workers_.at(worker) = {.stage = kLeaving, .since = now, .is_wanted = false};
  kill_times_[worker] = now;
}

// Failures are counted by slot. So healthy workers cannot hide one on their host that always fails,
// and one accident that kills several workers counts only once for each.
bool SlotFiller::allow_retry(int worker) { return ++failures_[slot_of(worker)] < kFailuresPerBan; }

void SlotFiller::note_commit(int worker) { failures_.erase(slot_of(worker)); }

std::string SlotFiller::ban(const std::string& host, Time now) {
  for (const auto& [worker, entry] : workers_) {
    if (worker_table_->host_name_of(worker) == host)
      dismiss(worker, "its host is blacklisted", now);
  }
  std::erase_if(failures_, [&](const auto& count) { return count.first.first == host; });
  if (is_banned(host)) return host + " is blacklisted";
  const auto cooldown = blacklist_.ban(host, now);
  if (!cooldown) return host + " is blacklisted";
  return fmt::format("{} is blacklisted for {} s", host,
                     std::chrono::round<std::chrono::seconds>(*cooldown).count());
}

std::int64_t SlotFiller::usable_slots() const {
  std::int64_t slots = 0;
  for (const Host& host : listed_) slots += is_banned(host.name) ? 0 : host.slots;
  return slots;
}

std::optional<Time> SlotFiller::next_deadline() const {
  std::optional<Time> next = blacklist_.next_release();
  for (const auto& [worker, time] : kill_times_) next = std::min(next.value_or(time), time);
  return next;
}

}  // namespace hvd::launcher
