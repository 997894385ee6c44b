// Starts a worker on every slot that an elastic job should use, and removes the other workers.
#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <optional>
#include <random>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "common/variables.h"
#include "launcher/supervisor/events.h"
#include "launcher/supervisor/worker_table.h"

namespace hvd::launcher {

// The limits within which an elastic job may change.
struct ElasticRules {
  int start_count = 1;
  int min_count = 1;
  int max_count = kMaxRanks;
  std::chrono::seconds slot_timeout{600};
  std::optional<std::chrono::seconds> start_limit;  // The time that a new worker has to call init.
  std::optional<int> reset_limit;
  std::optional<std::pair<int, int>> cooldown_seconds;
  std::uint32_t seed = 0;
};

// The hosts that an elastic job avoids, and until when.
class Blacklist {
 public:
  // Without a cooldown range, a host is blacklisted for good.
  Blacklist(std::optional<std::pair<int, int>> cooldown_seconds, std::uint32_t seed)
      : cooldown_seconds_(std::move(cooldown_seconds)), random_(seed) {}

  // Returns the length of the ban, or nothing if it is permanent.
  std::optional<Clock::duration> ban(const std::string& host, Time now);
  bool contains(const std::string& host) const { return ends_.contains(host); }
  void release(Time now);
  std::optional<Time> next_release() const;

 private:
  std::optional<std::pair<int, int>> cooldown_seconds_;
  std::mt19937 random_;
  std::map<std::string, int> ban_counts_;
  std::map<std::string, Time> ends_;
};

// A running worker of an elastic job.
struct ElasticWorker {
  enum class Stage : std::uint8_t {
    kStarting,
    kWaiting,  // Waiting in init.
    kMember,   // In the latest generation, and not yet back in init.
    kLeaving
  };

  Stage stage = Stage::kStarting;
  Time since;  // When it entered this stage.
  bool is_wanted = true;
  bool was_member = false;  // It has been a member of some generation.
  bool holds_state = false;
  // It replaces a worker whose loss was already counted as a reset.
  bool is_replacement = false;
};

class SlotFiller {
 public:
  // `grace` is how long a dismissed worker may take to exit.
  SlotFiller(const ElasticRules& rules, Clock::duration grace, WorkerTable& worker_table,
             Actions& actions);

  void list_hosts(std::vector<Host> hosts);
  // Decides who is wanted. With `may_start`, it also fills the vacant slots.
  void reconcile(bool may_start, Time now);

  // Call it when the worker has exited.
  void forget(int worker) { workers_.erase(worker); }
  void forget_host(int host);
  void dismiss(int worker, const std::string& reason, Time now);
  void kill(int worker, Time now);

  // Counts a failure against the worker's slot. Returns false if the slot has now failed too often.
  bool allow_retry(int worker);
  void note_commit(int worker);
  // Blacklists the host, and returns a message that says so.
  std::string ban(const std::string& host, Time now);

  std::map<int, ElasticWorker>& workers() { return workers_; }
  const std::map<int, ElasticWorker>& workers() const { return workers_; }
  const std::vector<Host>& listed() const { return listed_; }
  const std::set<int>& killed_after_dismissal() const { return killed_after_dismissal_; }
  bool is_banned(const std::string& host) const { return blacklist_.contains(host); }
  // The slots of the listed hosts that are not blacklisted.
  std::int64_t usable_slots() const;
  std::optional<Time> next_deadline() const;

 private:
  using Slot = std::pair<std::string, int>;  // A host, and a local rank.

  Slot slot_of(int worker) const {
    return {worker_table_->host_name_of(worker), (*worker_table_)[worker].local_rank};
  }
  std::set<Slot> choose_slots();
  void fill(const std::set<Slot>& slots, Time now);
  void retire_idle_agents(const std::set<Slot>& slots);

  int max_count_;
  Clock::duration grace_;
  WorkerTable* worker_table_;
  Actions* actions_;
  Blacklist blacklist_;
  std::vector<Host> listed_;              // In the order in which they were first listed.
  std::map<std::string, int> agents_;     // By host name.
  std::map<int, ElasticWorker> workers_;  // By worker.
  std::map<int, Time> kill_times_;        // By worker.
  std::set<int> killed_after_dismissal_;
  std::map<Slot, int> failures_;  // Counted since the slot's last commit.
};

}  // namespace hvd::launcher
