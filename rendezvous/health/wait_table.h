// Combines the heartbeats of one generation into a table of which rank waits for which. It has no
// clock and does no I/O.
#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <string>
#include <vector>

#include "common/deadline.h"
#include "rendezvous/health/heartbeat.h"

namespace hvd {

// An operation that some ranks have started and not finished.
struct OpenOperation {
  Wait wait;
  int process_set = 0;
  Clock::duration age{};
  std::vector<int> waiting;
  std::vector<int> missing;  // Empty while the operation is running.

  bool is_on_gpu() const { return wait.stage != Wait::Stage::kOnHost; }
};

class WaitTable {
 public:
  struct Row {
    Activity activity;
    std::deque<std::string> last_finished;  // Oldest first.
    std::uint64_t finished_count = 0;
    // How long this rank was seen working while a peer was seen waiting.
    Clock::duration awaited{};
    bool has_left = false;
    bool is_idle = false;  // See Usage.
    Clock::duration last_heard{};

    bool is_blocked() const;
    // This rank's entry for the queue that holds the operation, or null.
    const QueueActivity* queue_of(const OpenOperation& operation) const;
  };

  explicit WaitTable(int size);

  // `ranks` are ranks of the job. Throws an Error of kind kProtocol if one is out of range.
  void declare_set(int id, std::vector<int> ranks);
  // Does nothing if a set of other ranks has taken over the id.
  void forget_set(int id, const std::vector<int>& ranks);
  void update(int rank, Activity activity, bool is_idle = false);
  void remove(int rank);
  void advance(Clock::duration elapsed);
  // Tells that some process outside this table is alive, which must not be ended for a deadlock.
  void note_bystander() { last_busy_ = now_; }

  const std::vector<Row>& rows() const { return rows_; }
  const std::map<int, std::vector<int>>& sets() const { return sets_; }
  Clock::duration now() const { return now_; }
  Clock::duration longest_wait() const;
  // How long all ranks have been blocked with no operation started or finished. Otherwise zero.
  Clock::duration standstill() const;
  // For how much of that time every rank has also said that it is idle, and had no work on a GPU.
  Clock::duration idle_standstill() const;
  // The oldest first, and no more than a report could show.
  std::vector<OpenOperation> open_operations() const;
  // The members of a process set that have not started its operation with this key.
  std::vector<int> find_missing(int process_set, std::uint64_t key) const;

 private:
  // A process set, whether this is its GPU queue, and a ticket in that queue.
  using WaitId = std::pair<std::pair<int, bool>, std::uint64_t>;

  void note_finished(Row& row, const Activity& activity) const;
  std::vector<int> find_missing(const OpenOperation& operation) const;
  bool is_missing(int rank, const OpenOperation& operation) const;
  void add_awaited_time(Clock::duration elapsed);

  std::vector<Row> rows_;
  std::vector<std::map<WaitId, Clock::duration>> first_seen_;  // By rank.
  std::map<int, std::vector<int>> sets_;
  Clock::duration now_{};
  Clock::duration last_change_{};
  Clock::duration last_busy_{};
};

}  // namespace hvd
