#include "launcher/supervisor/staffing.h"

#include <fmt/core.h>

#include <algorithm>
#include <csignal>
#include <unordered_map>
#include <utility>

namespace hvd::launcher {
namespace {

using enum Hand::Stage;

constexpr int kFailuresPerBan = 3;

}  // namespace

Staffing::Staffing(const ElasticRules& rules, Clock::duration grace, Crew& crew, Actions& actions)
    : max_count_(rules.max_count),
      grace_(grace),
      crew_(&crew),
      actions_(&actions),
      blacklist_(rules.cooldown_seconds, rules.seed) {}

void Staffing::list_hosts(std::vector<Host> hosts) {
  std::unordered_map<std::string, std::size_t> places;
  for (const Host& host : listed_) places.emplace(host.name, places.size());
  std::ranges::stable_sort(hosts, {}, [&](const Host& host) {
    const auto place = places.find(host.name);
    return place == places.end() ? places.size() : place->second;
  });
  listed_ = std::move(hosts);
}

void Staffing::reconcile(bool may_start, Time now) {
  blacklist_.release(now);
  const std::set<Slot> slots = choose_slots();
  for (auto& [worker, hand] : hands_) {
    // A worker that holds the state stays until others take it over, since its host may be listed
    // again.
    if (!hand.is_wanted && hand.stage != kMember && !hand.holds_state) {
      send_away(worker, "its slot is no longer in use", now);
    }
  }
  std::erase_if(kill_times_, [&](const auto& due) {
    const auto& [worker, time] = due;
    if (hands_.contains(worker) && time <= now)
      actions_->emplace_back(action::EndRank{worker, SIGKILL});
    return !hands_.contains(worker) || time <= now;
  });
  if (may_start) fill(slots, now);
  retire_idle_agents(slots);
}

// Running workers keep their slots, those with the state first. Further slots follow the order of
// the list.
std::set<Staffing::Slot> Staffing::choose_slots() {
  std::unordered_map<std::string, int> usable;
  for (const Host& host : listed_) usable[host.name] = is_banned(host.name) ? 0 : host.slots;
  std::set<Slot> slots;
  const auto has_room = [&] { return std::ssize(slots) < max_count_; };
  for (const bool holds_state : {true, false}) {
    for (auto& [worker, hand] : hands_) {
      if (hand.holds_state != holds_state) continue;
      const Slot slot = slot_of(worker);
      hand.is_wanted = hand.stage != kLeaving && slot.second < usable[slot.first] && has_room();
      if (hand.is_wanted) slots.insert(slot);
    }
  }
  for (const Host& host : listed_) {
    for (int local = 0; local < usable[host.name] && has_room(); ++local)
      slots.emplace(host.name, local);
  }
  return slots;
}

void Staffing::fill(const std::set<Slot>& slots, Time now) {
  // A worker that is exiting still occupies its slot's memory and GPU.
  std::set<Slot> vacant = slots;
  for (const auto& [worker, hand] : hands_) vacant.erase(slot_of(worker));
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
      if (!agents_.contains(host.name)) agents_[host.name] = crew_->add_host(host.name);
      start.host = agents_[host.name];
      const int worker = crew_->add_worker(start.host, place.local_rank, place.rank);
      hands_[worker] = {.since = now, .is_replacement = failures_.contains(slot)};
      start.recruits.push_back({worker, place.local_rank});
    }
    if (!start.recruits.empty()) actions_->emplace_back(std::move(start));
  }
}

void Staffing::retire_idle_agents(const std::set<Slot>& slots) {
  std::erase_if(agents_, [&](const auto& agent) {
    const auto& [name, host] = agent;
    const auto next = slots.lower_bound({name, 0});
    const bool is_idle =
        crew_->running_on(host).empty() && (next == slots.end() || next->first != name);
    if (is_idle) actions_->emplace_back(action::RetireHost{host});
    return is_idle;
  });
}

void Staffing::forget_host(int host) {
  std::erase_if(hands_, [&](const auto& hand) { return (*crew_)[hand.first].host == host; });
  std::erase_if(agents_, [host](const auto& agent) { return agent.second == host; });
}

void Staffing::send_away(int worker, const std::string& reason, Time now) {
  Hand& hand = hands_.at(worker);
  if (hand.stage == kLeaving) return;
  if (hand.stage == kWaiting) {
    actions_->emplace_back(action::Dismiss{worker, reason});
  } else {
    actions_->emplace_back(action::EndRank{worker, SIGTERM});
  }
  hand = {.stage = kLeaving, .since = now, .is_wanted = false};
  kill_times_[worker] = now + grace_;
}

void Staffing::kill(int worker, Time now) {
  hands_.at(worker) = {.stage = kLeaving, .since = now, .is_wanted = false};
  kill_times_[worker] = now;
}

// Failures are counted by slot. So healthy workers cannot hide one on their host that always fails,
// and one accident that kills several workers counts only once for each.
bool Staffing::pardon(int worker) { return ++failures_[slot_of(worker)] < kFailuresPerBan; }

void Staffing::note_commit(int worker) { failures_.erase(slot_of(worker)); }

std::string Staffing::ban(const std::string& host, Time now) {
  for (const auto& [worker, hand] : hands_) {
    if (crew_->host_name_of(worker) == host) send_away(worker, "its host is blacklisted", now);
  }
  std::erase_if(failures_, [&](const auto& count) { return count.first.first == host; });
  if (is_banned(host)) return host + " is blacklisted";
  const auto cooldown = blacklist_.ban(host, now);
  if (!cooldown) return host + " is blacklisted";
  return fmt::format("{} is blacklisted for {} s", host,
                     std::chrono::round<std::chrono::seconds>(*cooldown).count());
}

std::int64_t Staffing::usable_slots() const {
  std::int64_t slots = 0;
  for (const Host& host : listed_) slots += is_banned(host.name) ? 0 : host.slots;
  return slots;
}

std::optional<Time> Staffing::next_deadline() const {
  std::optional<Time> next = blacklist_.next_release();
  for (const auto& [worker, time] : kill_times_) next = std::min(next.value_or(time), time);
  return next;
}

}  // namespace hvd::launcher
