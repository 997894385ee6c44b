#include "launcher/supervisor/muster.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <set>
#include <utility>

namespace hvd::launcher {
namespace {

using enum Hand::Stage;

// New workers join together to save resets, but a slow one delays the others only this long.
constexpr std::chrono::seconds kStragglerWait{10};
constexpr std::chrono::seconds kReminderPeriod{60};
constexpr std::size_t kMaxHostsNamed = 8;

constexpr std::string_view kStateIsLost =
    "No hosts from previous set remaining: no worker that holds the job's state is left";

std::string describe_hosts(const Crew& crew, const std::vector<int>& workers) {
  std::vector<std::string> hosts;
  for (auto first = workers.begin(); first != workers.end();) {
    if (hosts.size() == kMaxHostsNamed) return fmt::format("{}, ...", fmt::join(hosts, ", "));
    const auto end = std::find_if(
        first, workers.end(), [&](int worker) { return crew[worker].host != crew[*first].host; });
    hosts.push_back(fmt::format("{}:{}", crew.host_name_of(*first), end - first));
    first = end;
  }
  return fmt::format("{}", fmt::join(hosts, ", "));
}

}  // namespace

Muster::Muster(const ElasticRules& rules, Crew& crew, Staffing& staffing, Actions& actions)
    : rules_(rules), crew_(&crew), staffing_(&staffing), actions_(&actions) {}

std::optional<std::string> Muster::advance(Time now) {
  deadline_.reset();
  Census census = take_census();
  if (!are_newcomers_ripe(census, now)) census.newcomers.clear();
  if (census.members > 0) {
    announce_changes(census);
    if (!census.veterans.empty()) name_the_late(now);
    return std::nullopt;
  }
  const bool is_first = count_ == 0;
  if (!is_first && !census.has_holder) return std::string(kStateIsLost);
  if (std::cmp_less(census.veterans.size() + census.newcomers.size(), rules_.min_count)) {
    return await_slots(now);
  }
  if (!is_first && !census.has_wanted_holder) return std::string(kStateIsLost);
  return form(census, now);
}

Muster::Census Muster::take_census() const {
  Census census;
  for (const auto& [worker, hand] : staffing_->hands()) {
    const bool holds_state = hand.holds_state || (hand.is_veteran && !is_state_reported_);
    census.has_holder |= holds_state;
    census.has_wanted_holder |= holds_state && hand.is_wanted;
    if (hand.stage == kMember) {
      ++census.members;
      census.has_unwanted_member |= !hand.is_wanted;
    } else if (hand.stage == kStarting) {
      ++census.starting;
    } else if (hand.is_wanted && hand.is_veteran) {
      census.veterans.push_back(worker);
    } else if (hand.is_wanted) {
      census.newcomers.push_back(worker);
      census.first_arrival = std::min(census.first_arrival.value_or(hand.since), hand.since);
    }
  }
  return census;
}

bool Muster::are_newcomers_ripe(const Census& census, Time now) {
  if (census.starting == 0 || announced_.has_additions) return true;
  if (count_ == 0 || !census.first_arrival) return false;
  const Time due = *census.first_arrival + kStragglerWait;
  if (now < due) wake_at(due);
  return now >= due;
}

void Muster::announce_changes(const Census& census) {
  // A list with none of the job's hosts may be garbage that looks like host names. So the members
  // carry on until enough workers have really started on the new hosts.
  const bool is_believed = census.has_wanted_holder || staffing_->listed().empty() ||
                           std::cmp_greater_equal(census.newcomers.size(), rules_.min_count);
  if (!is_believed) return;
  const action::TellOfChange change{announced_.has_removals || census.has_unwanted_member,
                                    announced_.has_additions || !census.newcomers.empty()};
  if (std::exchange(announced_, change) != change) actions_->emplace_back(change);
}

std::optional<std::string> Muster::await_slots(Time now) {
  const bool has_begun = crew_->worker_count() > 0;
  const int needed = has_begun ? rules_.min_count : std::max(rules_.start_count, rules_.min_count);
  const std::int64_t usable = staffing_->usable_slots();
  if (usable >= needed) {
    slot_deadline_.reset();
    name_the_late(now);
    return std::nullopt;
  }
  const std::vector<Host>& listed = staffing_->listed();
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
void Muster::name_the_late(Time now) {
  if (!next_reminder_) next_reminder_ = now + kReminderPeriod;
  if (now >= *next_reminder_) {
    next_reminder_ = now + kReminderPeriod;
    std::map<Hand::Stage, std::set<int>> workers;
    for (const auto& [worker, hand] : staffing_->hands()) workers[hand.stage].insert(worker);
    const std::set<int>& late = workers[workers.contains(kMember) ? kMember : kStarting];
    if (!late.empty() && workers.contains(kWaiting)) {
      say(fmt::format("still waiting for {} to call init", crew_->describe_ranks(late)));
    }
  }
  wake_at(*next_reminder_);
}

std::optional<std::string> Muster::form(const Census& census, Time now) {
  std::map<int, Hand>& hands = staffing_->hands();
  const bool only_refills =
      !is_broken_ && census.veterans.size() == members_.size() && !census.newcomers.empty() &&
      std::ranges::all_of(census.newcomers, [&](int each) { return hands[each].is_replacement; });
  const bool is_reset = count_ > 0 && !only_refills;
  if (is_reset && resets_++ == rules_.reset_limit) {
    return fmt::format("the job has exceeded limit {} on resets, which --reset-limit sets",
                       resets_ - 1);
  }

  members_ = rank_order(census);
  for (int rank = 0; const int worker : members_) {
    Hand& hand = hands[worker];
    hand = {.stage = kMember,
            .since = now,
            .is_veteran = true,
            .holds_state = hand.holds_state || count_ == 0};
    crew_->set_rank(worker, rank++);
  }
  for (auto& [worker, hand] : hands) {
    if (hand.stage == kMember) continue;
    hand.is_replacement |= is_reset;
    if (!hand.is_wanted) staffing_->send_away(worker, "its slot is no longer in use", now);
  }
  actions_->emplace_back(action::Form{members_});
  if (count_++ > 0) {
    say(fmt::format("the job goes on at size {}, on {}", members_.size(),
                    describe_hosts(*crew_, members_)));
  }
  announced_ = {};
  is_broken_ = false;
  slot_deadline_ = next_reminder_ = std::nullopt;
  return advance(now);  // Sets the deadline for new workers that were left out.
}

// A host's ranks are consecutive, and hosts and ranks keep their order. Rank 0 must hold the state.
std::vector<int> Muster::rank_order(const Census& census) const {
  const std::map<int, Hand>& hands = staffing_->hands();
  std::vector<int> order = census.veterans;
  std::ranges::sort(order, {}, [&](int worker) {
    return std::pair(!hands.at(worker).holds_state, (*crew_)[worker].rank);
  });
  std::map<std::string, std::size_t> listed_place;
  for (const Host& host : staffing_->listed()) listed_place.emplace(host.name, listed_place.size());
  std::vector<int> newcomers = census.newcomers;
  std::ranges::sort(newcomers, {}, [&](int worker) {
    return std::pair(listed_place.at(crew_->host_name_of(worker)), (*crew_)[worker].local_rank);
  });
  order.insert(order.end(), newcomers.begin(), newcomers.end());

  std::map<int, std::size_t> host_place;
  for (const int worker : order) host_place.emplace((*crew_)[worker].host, host_place.size());
  std::ranges::stable_sort(order, {},
                           [&](int worker) { return host_place.at((*crew_)[worker].host); });
  return order;
}

void Muster::wake_at(Time time) { deadline_ = std::min(deadline_.value_or(time), time); }

}  // namespace hvd::launcher
