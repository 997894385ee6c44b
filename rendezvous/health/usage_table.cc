#include "rendezvous/health/usage_table.h"

#include <algorithm>
#include <utility>

namespace hvd {
namespace {

constexpr std::uint64_t kSliceMicroseconds = 5'000'000;
constexpr std::size_t kMaxSlices = 7;
constexpr double kStragglerShare = 0.2;
// A period lasts until some operation has finished. So one long pause, as for a checkpoint, touches
// at most two periods, and makes no straggler.
constexpr int kLatePeriods = 3;

double share_of(std::uint64_t part, std::uint64_t whole) {
  return whole == 0 ? 0 : std::min(static_cast<double>(part) / static_cast<double>(whole), 1.0);
}

}  // namespace

UsageTotals& UsageTotals::operator+=(const UsageTotals& other) {
  microseconds += other.microseconds;
  waiting_microseconds += other.waiting_microseconds;
  transfer_microseconds += other.transfer_microseconds;
  steps += other.steps;
  operations += other.operations;
  return *this;
}

UsageTable::UsageTable(int size, Clock::duration span)
    : rows_(size), period_length_(span / kLatePeriods) {}

void UsageTable::add(int rank, const Usage& usage) {
  if (usage.microseconds == 0) return;
  Row& row = rows_[rank];
  UsageTotals totals{.microseconds = usage.microseconds, .steps = usage.steps};
  for (const QueueUsage& queue : usage.queues) {
    totals.waiting_microseconds += queue.waiting_microseconds;
    totals.transfer_microseconds += queue.transfer_microseconds;
    totals.operations += queue.operations;
    // The stages of a pipeline wait for each other by design, so send and recv blame nobody.
    if (!queue.is_pairwise && period_length_ != Clock::duration{}) {
      row.waiting_by_set[queue.process_set] += queue.waiting_microseconds;
    }
  }
  if (row.slices.empty() || row.slices.back().microseconds >= kSliceMicroseconds) {
    row.slices.emplace_back();
  }
  if (row.slices.size() > kMaxSlices) row.slices.pop_front();
  row.slices.back() += totals;
  row.period += totals;
}

UsageTotals UsageTable::recent(int rank) const {
  UsageTotals sum;
  for (const UsageTotals& slice : rows_[rank].slices) sum += slice;
  // Several threads of a rank may be blocked at once.
  sum.transfer_microseconds = std::min(sum.transfer_microseconds, sum.microseconds);
  sum.waiting_microseconds =
      std::min(sum.waiting_microseconds, sum.microseconds - sum.transfer_microseconds);
  return sum;
}

std::optional<Straggler> UsageTable::find_straggler(const WaitTable& table) {
  if (period_length_ == Clock::duration{}) return std::nullopt;
  const auto has_progressed = [](const Row& row) { return row.period.operations > 0; };
  if (table.now() - period_start_ >= period_length_ && std::ranges::any_of(rows_, has_progressed)) {
    end_period(table);
  }
  for (int rank = 0; rank < std::ssize(rows_); ++rank) {
    Row& row = rows_[rank];
    if (row.late_periods < kLatePeriods || std::exchange(row.was_named, true)) continue;
    return Straggler{rank, row.awaited / row.late_span, row.late_span};
  }
  return std::nullopt;
}

void UsageTable::end_period(const WaitTable& table) {
  const Clock::duration length = table.now() - std::exchange(period_start_, table.now());
  const std::vector<double> shares = awaited_shares(table);
  for (std::size_t rank = 0; rank < rows_.size(); ++rank) {
    Row& row = rows_[rank];
    if (shares[rank] > kStragglerShare) {
      ++row.late_periods;
      row.late_span += length;
      row.awaited += shares[rank] * length;
    } else {
      row.late_periods = 0;
      row.late_span = {};
      row.awaited = {};
    }
    row.period = {};
    row.waiting_by_set.clear();
  }
}

// A rank is awaited for as long as the typical other member of a process set waits there, less the
// time that it waits itself. So ranks that take turns at being late are not to blame, and neither
// is one that is late because it waited in another set.
std::vector<double> UsageTable::awaited_shares(const WaitTable& table) const {
  std::vector<double> shares(rows_.size());
  for (const auto& [id, members] : table.sets()) {
    if (members.size() < 2) continue;
    std::vector<double> waits;
    for (const int rank : members) {
      const Row& row = rows_[rank];
      const auto found = row.waiting_by_set.find(id);
      waits.push_back(
          found == row.waiting_by_set.end() ? 0 : share_of(found->second, row.period.microseconds));
    }
    // For a rank that waits less than most, this is the median of the others.
    const auto median = waits.begin() + (std::ssize(waits) + 1) / 2;
    std::ranges::nth_element(waits, median);
    for (const int rank : members) {
      const UsageTotals& own = rows_[rank].period;
      if (own.microseconds == 0) continue;
      shares[rank] =
          std::max(shares[rank], *median - share_of(own.waiting_microseconds, own.microseconds));
    }
  }
  return shares;
}

}  // namespace hvd
