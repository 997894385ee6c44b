#include "rendezvous/health/stall_inspector.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <set>

#include "common/printable.h"
#include "common/rank_tally.h"
#include "common/variables.h"

namespace hvd {
namespace {

using Operations = std::vector<OpenOperation>;

// Only another thread of the program could end a deadlock, so it is reported before the stall
// warning.
constexpr std::chrono::seconds kDeadlockNotice{10};
constexpr std::size_t kMaxOperationLines = 8;
constexpr std::size_t kMaxRankLines = 16;
constexpr std::size_t kMaxNames = 6;

std::int64_t seconds_of(Clock::duration time) {
  return std::chrono::duration_cast<std::chrono::seconds>(time).count();
}

std::string describe(const std::vector<int>& ranks) { return RankTally::of(ranks).describe(); }

std::string who_waits(const OpenOperation& open) {
  return fmt::format(
      "{} {} for {} in {}{}", describe(open.waiting), open.waiting.size() == 1 ? "waits" : "wait",
      open.missing.empty() ? "NCCL" : describe(open.missing), printable(open.wait.describe()),
      open.process_set > 0 ? fmt::format(" of process set {}", open.process_set) : "");
}

// A join is expected to wait while other ranks have data, so it never counts. An NCCL kernel may
// hang without an error, so it counts even if no rank is missing. Our own transfers detect broken
// links.
Operations find_stalled(const WaitTable& table, Clock::duration time) {
  Operations stalled = table.open_operations();
  std::erase_if(stalled, [time](const OpenOperation& open) {
    const bool is_running = open.missing.empty() && open.wait.stage != Wait::Stage::kInNccl;
    return is_running || open.age < time || open.wait.kind == "JOIN";
  });
  std::ranges::stable_sort(stalled, {}, [](const auto& open) { return open.waiting.front(); });
  return stalled;
}

std::vector<int> find_absent(const WaitTable& table, const Operations& stalled) {
  std::set<int> absent;
  for (const OpenOperation& open : stalled) absent.insert(open.missing.begin(), open.missing.end());
  std::erase_if(absent, [&](int rank) { return table.rows()[rank].is_blocked(); });
  return {absent.begin(), absent.end()};
}

// Lists one operation for each group of waiting ranks first, so that every group is mentioned.
std::string list_operations(const Operations& stalled) {
  std::vector<std::string> lines;
  std::vector<std::string> further;
  std::set<std::vector<int>> groups;
  for (const OpenOperation& open : stalled) {
    (groups.insert(open.waiting).second ? lines : further).push_back(who_waits(open));
  }
  lines.insert(lines.end(), further.begin(), further.end());
  if (lines.size() > kMaxOperationLines) {
    lines.resize(kMaxOperationLines);
    lines.emplace_back("...");
  }
  return fmt::format("  {}\n", fmt::join(lines, "\n  "));
}

// Tools parse this part, so it keeps Horovod's format.
std::string list_missing_ranks(const Operations& stalled, bool is_shutdown) {
  std::map<int, std::set<std::string>> owed;
  for (const OpenOperation& open : stalled) {
    const std::string name = open.wait.name.empty() ? open.wait.describe() : open.wait.name;
    for (const int rank : open.missing) owed[rank].insert(printable(name));
  }
  std::string text = owed.empty() ? "" : "Missing ranks:\n";
  for (std::size_t count = 0; const auto& [rank, names] : owed) {
    if (++count > kMaxRankLines) return text + "...\n";
    const auto shown = static_cast<std::ptrdiff_t>(std::min(names.size(), kMaxNames));
    text += fmt::format("{}{}: [{}{}]\n", rank, is_shutdown ? "!" : "",
                        fmt::join(names.begin(), std::next(names.begin(), shown), ", "),
                        names.size() > kMaxNames ? " ..." : "");
  }
  return text;
}

// Whether the rank seems to be in a training step: it waits for many operations, or for a repeated
// one.
bool is_in_a_loop(const WaitTable::Row& row) {
  return std::ranges::any_of(row.activity, [&](const QueueActivity& queue) {
    return queue.pending_count > 1 || std::ranges::any_of(queue.waits, [&](const Wait& wait) {
             return std::ranges::count(row.last_finished, wait.describe()) > 0;
           });
  });
}

// A rank lists a send on the host only while its receiver holds it back.
std::string explain_held_back_send(const Operations& stalled) {
  const auto send = std::ranges::find_if(stalled, [](const OpenOperation& open) {
    return open.wait.kind == "SEND" && !open.is_on_gpu();
  });
  if (send == stalled.end()) return "";
  return fmt::format(
      "A send is held back, because rank {} has buffered 1 GiB from rank {} that it has not "
      "received. It must call recv before more can be sent.",
      send->wait.peer, send->waiting.front());
}

std::string guess_cause(const WaitTable& table, const Operations& stalled) {
  if (std::string cause = explain_held_back_send(stalled); !cause.empty()) return cause;
  std::vector<std::string_view> causes{
      "the ranks gave one operation different names",
      "only some ranks run a collective, as under `if rank == 0`",
      "uneven data gave some ranks more batches than others, which hvd.join() allows for"};
  const auto in_a_loop = std::ranges::count_if(table.rows(), is_in_a_loop);
  const bool is_one_kind = std::ranges::all_of(stalled, [&](const OpenOperation& open) {
    return open.wait.kind == stalled.front().wait.kind && !open.wait.name.empty();
  });
  const bool is_first_alone = stalled.front().waiting == std::vector{0} &&
                              (!is_one_kind || stalled.back().waiting.size() > 1);
  const bool is_uneven = in_a_loop > 0 && in_a_loop < std::ssize(table.rows());
  if (is_uneven && !(is_first_alone && !is_in_a_loop(table.rows().front()))) {
    std::swap(causes[0], causes[2]);
  } else if (is_first_alone || !is_one_kind) {
    std::swap(causes[0], causes[1]);
  }
  return fmt::format("Most likely, {}. Or else {}, or {}.", causes[0], causes[1], causes[2]);
}

std::string explain_gpu_stall(const OpenOperation& open) {
  if (open.missing.empty()) {
    return "Every GPU has reached it, so NCCL or its network hangs. NCCL_DEBUG=INFO shows more.\n";
  }
  return fmt::format("Earlier work on the GPU of {} is slow, or hangs.\n", describe(open.missing));
}

std::string word_report(const WaitTable& table, const Operations& stalled, Clock::duration time,
                        bool is_shutdown) {
  std::string text = fmt::format(
      "One or more tensors were submitted by some ranks, and have awaited the others for more "
      "than {} seconds.\n{}{}",
      seconds_of(time), list_operations(stalled), list_missing_ranks(stalled, is_shutdown));
  const std::vector<int> absent = find_absent(table, stalled);
  const auto on_gpu = std::ranges::find_if(stalled, &OpenOperation::is_on_gpu);
  if (const std::string deadlock = explain_deadlock(table, time / 2); !deadlock.empty()) {
    text += deadlock + "\n";
  } else if (on_gpu != stalled.end()) {
    text += explain_gpu_stall(*on_gpu);
  } else if (const std::string cause = explain_held_back_send(stalled); !cause.empty()) {
    text += cause + "\n";
  } else if (!absent.empty()) {
    text += fmt::format("Alive, but busy with something else: {}. ", describe(absent));
  }
  return text;
}

std::string word_cause(std::string_view verb, const Operations& stalled, Clock::duration time) {
  std::string cause = fmt::format("the job {} for {} s, and has been shut down: {}", verb,
                                  seconds_of(time), who_waits(stalled.front()));
  if (stalled.back().waiting == stalled.front().waiting) return cause;
  return fmt::format("{}, while {}", cause, who_waits(stalled.back()));
}

}  // namespace

StallInspector::StallInspector(const Limits& limits)
    : warning_time_(std::chrono::seconds(limits.stall_warning_seconds)),
      shutdown_time_(std::chrono::seconds(limits.stall_shutdown_seconds)),
      deadlock_time_(std::chrono::seconds(limits.deadlock_shutdown_seconds)) {}

std::optional<StallReport> StallInspector::inspect(const WaitTable& table) {
  constexpr Clock::duration kNever{};
  const Clock::duration longest = table.longest_wait();
  if (shutdown_time_ != kNever && longest >= shutdown_time_) {
    if (const Operations stalled = find_stalled(table, shutdown_time_); !stalled.empty()) {
      // The report also lists operations that have waited a little less.
      const Operations all = find_stalled(table, shutdown_time_ / 2);
      return StallReport{word_report(table, all, shutdown_time_, true) +
                             fmt::format("Will shutdown, as {} asks.", variables::kStallShutdown),
                         word_cause("stalled", all, shutdown_time_), find_absent(table, stalled)};
    }
  }
  if (deadlock_time_ != kNever && table.idle_standstill() >= deadlock_time_ &&
      !explain_deadlock(table, deadlock_time_).empty()) {
    const Operations all = find_stalled(table, {});
    return StallReport{word_report(table, all, deadlock_time_, true) +
                           fmt::format("Will shutdown. To keep a deadlocked job, pass "
                                       "--stall-check-shutdown-time-seconds 0, or set {}=0.",
                                       variables::kStallShutdown),
                       word_cause("was deadlocked", all, deadlock_time_)};
  }
  if (warning_time_ == kNever) return std::nullopt;

  has_named_deadlock_ &= table.standstill() >= kDeadlockNotice;
  const bool is_new_deadlock =
      !has_named_deadlock_ && !explain_deadlock(table, kDeadlockNotice).empty();
  if (!is_new_deadlock && (longest < warning_time_ || table.now() < next_warning_)) {
    return std::nullopt;
  }
  const Clock::duration time =
      is_new_deadlock ? std::min<Clock::duration>(kDeadlockNotice, warning_time_) : warning_time_;
  if (find_stalled(table, time).empty()) return std::nullopt;
  has_named_deadlock_ |= is_new_deadlock;
  next_warning_ = table.now() + warning_time_;
  std::string text = word_report(table, find_stalled(table, time / 2), time, false);
  if (deadlock_time_ != kNever && !explain_deadlock(table, time / 2).empty()) {
    text += fmt::format("The job will be ended once all its threads have been idle for {} s. ",
                        seconds_of(deadlock_time_));
  }
  return StallReport{text + "`horovodrun --status --stacks` shows where each rank is."};
}

std::string explain_deadlock(const WaitTable& table, Clock::duration time) {
  if (table.standstill() < time || table.standstill() == Clock::duration{}) return "";
  // A rank that has done its part of a long transfer looks as if it had never started it.
  const auto is_transferring = [](const WaitTable::Row& row) {
    return std::ranges::any_of(row.activity, &QueueActivity::is_transferring);
  };
  if (std::ranges::any_of(table.rows(), is_transferring)) return "";
  const Operations open = table.open_operations();
  const Operations stalled = find_stalled(table, {});
  // If no rank is missing, the operation is a long transfer, unless some rank's list was truncated.
  const auto is_running = [&](const OpenOperation& operation) {
    if (operation.is_on_gpu()) return true;
    return operation.missing.empty() && std::ranges::none_of(table.rows(), [&](const auto& row) {
             const QueueActivity* queue = row.queue_of(operation);
             return queue != nullptr && queue->is_cut;
           });
  };
  if (stalled.empty() || std::ranges::any_of(open, is_running)) return "";
  return "Every rank is blocked, and nothing can match: this is a deadlock. " +
         guess_cause(table, stalled);
}

std::string list_stacks(const std::map<int, std::string>& stacks) {
  std::map<std::string_view, std::vector<int>> ranks_with;
  for (const auto& [rank, own] : stacks) ranks_with[own].push_back(rank);
  std::string text;
  for (const auto& [rank, own] : stacks) {
    const auto group = ranks_with.extract(own);
    if (!group) continue;
    text += fmt::format(
        "\nStacks of {}:\n{}", describe(group.mapped()),
        own.empty() ? "none: they come only from a live Python program, between init and shutdown"
                    : own);
    if (!text.ends_with('\n')) text += '\n';
  }
  return text;
}

}  // namespace hvd
