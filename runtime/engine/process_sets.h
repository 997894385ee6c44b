// The process sets of one rank: the whole job, and those that were added. Each has its own engine
// and backend, so none waits for another.
#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "backends/interface/group.h"
#include "runtime/engine/engine.h"
#include "runtime/timeline/timeline.h"

namespace hvd {

struct ProcessSet {
  int id = 0;
  std::uint64_t serial = 0;  // Unlike the id, this is never reused.
  Membership members;
  std::shared_ptr<Engine> engine;  // Null on a rank that is no member.
};

// Any thread may call it.
class ProcessSets {
 public:
  // Blocks until all ranks are connected. `world` has no session in a job without a launcher.
  ProcessSets(Group world, const Settings& settings, Timeline& timeline, GpuContext& gpu,
              const InterruptCheck& check);

  const ProcessSet& world() const { return *world_; }
  // Throws an Error of kind kInvalidArgument for an unknown id.
  std::shared_ptr<const ProcessSet> find(int id);

  // Every rank of the job makes these calls, in the same order. Then all succeed, or all throw.
  int add(std::vector<int> ranks);
  void remove(int id);
  // Only the members make this call. The set lasts until stop(), and a repeated call returns it.
  int add_among_members(std::vector<int> ranks);

  Activity activity();
  std::vector<QueueUsage> usage();
  // The ranks that have not started an operation of one of the engines. Blocks for a moment.
  std::vector<int> find_missing(const OperationQueue& queue, const Operation& operation);

  // Returns the name of an on-demand operation in another set that keeps some rank from starting
  // `operation`, or "".
  std::string find_demand_beside(const OperationQueue& queue, const Operation& operation);

  // A departure ends only the sets that the rank was in.
  void on_generation_end(const GenerationEnd& ending);
  // Stops all engines, and returns how many rounds each finished, for the peers. Connections stay
  // open until close().
  std::string stop();
  void close();

 private:
  std::shared_ptr<ProcessSet> connect(int id, std::uint64_t serial, std::vector<int> ranks,
                                      const InterruptCheck& check);
  void connect_or_fail_job(int id, std::uint64_t serial, std::vector<int> ranks,
                           const InterruptCheck& check);
  Group group_of(const ProcessSet& set) const;
  void check_ranks(const std::vector<int>& ranks) const;
  std::optional<int> find_same(const std::vector<int>& ranks, bool is_among_members);
  void register_set(const std::shared_ptr<const ProcessSet>& set);
  std::vector<std::shared_ptr<const ProcessSet>> members_only();
  std::shared_ptr<const ProcessSet> set_of(const OperationQueue& queue);

  Group everybody_;
  Settings settings_;
  Timeline* timeline_;
  GpuContext* gpu_;
  std::shared_ptr<const ProcessSet> world_;

  std::mutex change_mutex_;  // Held while a set is added or removed. Guards the next four members.
  std::uint64_t next_serial_ = 1;
  std::int64_t sets_led_ = 0;  // Those of add_among_members() in which we are the first rank.
  int next_id_ = 1;
  std::deque<int> free_ids_;

  std::mutex mutex_;  // Guards the members below.
  std::map<int, std::shared_ptr<const ProcessSet>> sets_;
  std::vector<GenerationEnd> endings_;  // Replayed to each set that is added later.
  bool is_stopping_ = false;
};

}  // namespace hvd
