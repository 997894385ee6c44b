// Who waits for what, and for whom, put together from the heartbeats of one generation.
// It has no clock and does no I/O.
#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <string>
#include <vector>

#include "common/deadline.h"
#include "rendezvous/health/activity.h"

namespace hvd {

// One operation, across the ranks.
struct OpenOperation {
  Wait wait;
  int process_set = 0;
  Clock::duration age{};
  std::vector<int> waiting;
  std::vector<int> missing;  // Empty while it is being carried out.

  bool is_on_gpu() const { return wait.stage != Wait::Stage::kOnHost; }
};

class WaitTable {
 public:
  struct Row {
    Activity activity;
    std::deque<std::string> last_finished;  // Oldest first.
    std::uint64_t finished_count = 0;
    // For how long it was found at work while a peer was found waiting.
    Clock::duration awaited{};
    bool has_left = false;

    bool is_blocked() const;
    // This rank's side of the queue that holds the operation. Null if it has none.
    const QueueActivity* queue_of(const OpenOperation& operation) const;
  };

  explicit WaitTable(int size);

  // The ranks are those of the job. Throws an Error of kind kProtocol if one is not.
  void declare_set(int id, std::vector<int> ranks);
  void update(int rank, Activity activity);
  void remove(int rank);
  void advance(Clock::duration elapsed);

  const std::vector<Row>& rows() const { return rows_; }
  Clock::duration now() const { return now_; }
  Clock::duration longest_wait() const;
  // For how long every rank has been blocked, with nothing started or finished. Else zero.
  Clock::duration standstill() const;
  // The oldest first, and no more than a report could show.
  std::vector<OpenOperation> open_operations() const;

 private:
  // A process set, whether the queue is that of its GPU, and a ticket in it.
  using WaitId = std::pair<std::pair<int, bool>, std::uint64_t>;

  void note_finished(Row& row, const Activity& activity) const;
  std::vector<int> find_missing(const OpenOperation& operation) const;
  bool is_missing(int rank, const OpenOperation& operation) const;
  void charge_the_awaited(Clock::duration elapsed);

  std::vector<Row> rows_;
  std::vector<std::map<WaitId, Clock::duration>> first_seen_;  // By rank.
  std::map<int, std::vector<int>> sets_;
  Clock::duration now_{};
  Clock::duration last_change_{};
};

}  // namespace hvd
