// One rank of one job, from init to shutdown. It has no globals, so tests can run ranks as threads.
#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <span>
#include <string>

#include "rendezvous/session.h"
#include "runtime/bootstrap/settings.h"
#include "runtime/engine/point_to_point_queue.h"
#include "runtime/engine/process_sets.h"

namespace hvd {

// A rank's place in the job, on its host, and across hosts.
struct RankLayout {
  // Hosts are numbered from 0, in the order of their lowest ranks. If `local_ranks` is empty, they
  // count up from 0 on each host.
  static RankLayout of(int rank, std::span<const int> host_of_rank,
                       std::span<const int> local_ranks = {});

  int rank = 0;
  int size = 1;
  int local_rank = 0;
  int local_size = 1;
  // Among the ranks that have this local rank.
  int cross_rank = 0;
  int cross_size = 1;
  bool is_homogeneous = true;

  bool operator==(const RankLayout&) const = default;
};

class Runtime {
 public:
  // Blocks until every rank has joined and all are connected.
  explicit Runtime(const Settings& settings, const InterruptCheck& check = nullptr);
  Runtime(const Runtime&) = delete;
  Runtime& operator=(const Runtime&) = delete;
  ~Runtime();

  const RankLayout& layout() const { return layout_; }
  ProcessSets& process_sets() { return *sets_; }
  // The engine of the global process set.
  Engine& engine() { return *sets_->world().engine; }
  PointToPointQueue& point_to_point() { return *point_to_point_; }
  GpuContext& gpu() { return *gpu_; }
  // Null in a process without a job.
  Session* session() { return session_ ? &*session_ : nullptr; }

  // Warns through the launcher if there is one, and otherwise in the log.
  void warn_once(const std::string& topic, const std::string& text);

  // Rank 0's calls apply to all ranks, and those of the others do nothing.
  void start_timeline(const std::string& path, bool marks_cycles);
  void stop_timeline() { timeline_->control({TimelineRequest::Action::kStop}); }

  // Fails the job on every rank. `cause` continues the sentence "rank 2 on node1 ...".
  void abort(const std::string& cause);
  // Leaves the job. Calls that other threads are blocked in then fail.
  void shut_down();

 private:
  bool try_to_connect(const Settings& settings, const InterruptCheck& check);
  void join(const Settings& settings, const InterruptCheck& check);
  void connect(const Settings& settings, const InterruptCheck& check);
  std::string find_address(const Settings& settings, const InterruptCheck& check);
  void prepare_timeline(const Settings& settings);
  void report_health(const Settings& settings);
  void on_generation_end(const GenerationEnd& ending);
  void pin_engine(const Settings& settings);

  Log log_;
  std::mutex topics_mutex_;
  std::set<std::string> warned_topics_;
  RankLayout layout_;
  std::optional<Session> session_;
  std::optional<Timeline> timeline_;
  std::unique_ptr<GpuContext> gpu_;
  std::optional<PointToPointQueue> point_to_point_;
  std::optional<ProcessSets> sets_;
  Session::Watch watch_;
  Registration reporting_;
  Registration usage_reporting_;
};

}  // namespace hvd
