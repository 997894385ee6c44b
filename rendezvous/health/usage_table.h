// Sums up how the ranks of one generation spend their time, and finds stragglers. It has no clock
// and does no I/O.
#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <vector>

#include "rendezvous/health/heartbeat.h"
#include "rendezvous/health/wait_table.h"

namespace hvd {

// What one rank did in a span of time. It computed for the rest of that time.
struct UsageTotals {
  std::uint64_t microseconds = 0;
  std::uint64_t waiting_microseconds = 0;
  std::uint64_t transfer_microseconds = 0;
  std::uint64_t steps = 0;
  std::uint64_t operations = 0;

  UsageTotals& operator+=(const UsageTotals& other);
};

struct Straggler {
  int rank = 0;
  double share = 0;  // Of the time, for which the others waited.
  Clock::duration span{};
};

class UsageTable {
 public:
  // A rank is a straggler if it has kept the others waiting throughout `span`. Zero means never.
  UsageTable(int size, Clock::duration span);

  void add(int rank, const Usage& usage);
  // The last half minute, or a little more.
  UsageTotals recent(int rank) const;

  // Call it after each WaitTable::advance(). It returns no rank twice.
  std::optional<Straggler> find_straggler(const WaitTable& table);

 private:
  struct Row {
    std::deque<UsageTotals> slices;  // Oldest first.
    // These two cover the present period.
    UsageTotals period;
    std::map<int, std::uint64_t> waiting_by_set;
    // These cover the consecutive periods in which it kept the others waiting.
    int late_periods = 0;
    Clock::duration late_span{};
    std::chrono::duration<double> awaited{};
    bool was_named = false;
  };

  std::vector<double> awaited_shares(const WaitTable& table) const;
  void end_period(const WaitTable& table);

  std::vector<Row> rows_;
  Clock::duration period_length_;
  Clock::duration period_start_{};
};

}  // namespace hvd
