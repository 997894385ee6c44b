// Starts a worker on every slot that an elastic job should use, and removes the other workers.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "launcher/supervisor/blacklist.h"
#include "launcher/supervisor/crew.h"
#include "launcher/supervisor/elastic_rules.h"
#include "launcher/supervisor/events.h"

namespace hvd::launcher {

// A running worker of an elastic job.
struct Hand {
  enum class Stage : std::uint8_t {
    kStarting,
    kWaiting,  // Waiting in init.
    kMember,   // In the latest generation, and not yet back in init.
    kLeaving
  };

  Stage stage = Stage::kStarting;
  Time since;  // When it entered this stage.
  bool is_wanted = true;
  bool is_veteran = false;  // It has been a member of some generation.
  bool holds_state = false;
  // It replaces a worker whose loss was already counted as a reset.
  bool is_replacement = false;
};

class Staffing {
 public:
  // `grace` is how long a dismissed worker may take to exit.
  Staffing(const ElasticRules& rules, Clock::duration grace, Crew& crew, Actions& actions);

  void list_hosts(std::vector<Host> hosts);
  // Decides who is wanted. With `may_start`, it also fills the vacant slots.
  void reconcile(bool may_start, Time now);

  // Call it when the worker has exited.
  void forget(int worker) { hands_.erase(worker); }
  void forget_host(int host);
  void send_away(int worker, const std::string& reason, Time now);
  void kill(int worker, Time now);

  // Counts a failure against the worker's slot. Returns false if the slot has now failed too often.
  bool pardon(int worker);
  void note_commit(int worker);
  // Blacklists the host, and returns a message that says so.
  std::string ban(const std::string& host, Time now);

  std::map<int, Hand>& hands() { return hands_; }
  const std::map<int, Hand>& hands() const { return hands_; }
  const std::vector<Host>& listed() const { return listed_; }
  bool is_banned(const std::string& host) const { return blacklist_.contains(host); }
  // The slots of the listed hosts that are not blacklisted.
  std::int64_t usable_slots() const;
  std::optional<Time> next_deadline() const;

 private:
  using Slot = std::pair<std::string, int>;  // A host, and a local rank.

  Slot slot_of(int worker) const {
    return {crew_->host_name_of(worker), (*crew_)[worker].local_rank};
  }
  std::set<Slot> choose_slots();
  void fill(const std::set<Slot>& slots, Time now);
  void retire_idle_agents(const std::set<Slot>& slots);

  int max_count_;
  Clock::duration grace_;
  Crew* crew_;
  Actions* actions_;
  Blacklist blacklist_;
  std::vector<Host> listed_;           // In the order in which they were first listed.
  std::map<std::string, int> agents_;  // By host name.
  std::map<int, Hand> hands_;          // By worker.
  std::map<int, Time> kill_times_;     // By worker.
  std::map<Slot, int> failures_;       // Counted since the slot's last commit.
};

}  // namespace hvd::launcher
