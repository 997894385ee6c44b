// Formats the status as a table.
#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "common/rank_tally.h"
#include "launcher/output/table.h"
#include "launcher/remote/commands.h"
#include "launcher/status/job_status.h"

namespace hvd::launcher {
namespace {

// Replaces control characters, so that a tensor's name cannot break the table or affect the
// terminal.
std::string printable(std::string text) {
  const auto is_control = [](unsigned char byte) { return byte < ' ' || byte == 0x7f; };
  std::ranges::replace_if(text, is_control, '?');
  return text;
}

std::string describe_wait(const RankStatus& rank) {
  if (rank.waits.empty()) {
    return rank.pending_count == 0 ? "-" : fmt::format("{} operations", rank.pending_count);
  }
  const WaitStatus& wait = rank.waits.front();
  std::string text = fmt::format("{}, {} s", printable(wait.operation), wait.milliseconds / 1000);
  if (wait.missing_count > 0) text += ", for " + RankTally::of(wait.missing_ranks).describe();
  if (wait.missing_count > std::ssize(wait.missing_ranks)) text += ", ...";
  if (rank.pending_count > 1) text += fmt::format(" (and {} more)", rank.pending_count - 1);
  return text;
}

// Groups the ranks that have the same stacks, so that an odd one stands out.
std::string list_stacks(const JobStatus& status) {
  std::map<std::string_view, std::vector<int>> ranks_with;
  for (const RankStatus& rank : status.ranks) ranks_with[rank.stacks].push_back(rank.rank);
  std::string text;
  for (const RankStatus& rank : status.ranks) {
    const auto group = ranks_with.extract(rank.stacks);
    if (!group) continue;
    text += fmt::format("\nStacks of {}:\n{}", RankTally::of(group.mapped()).describe(),
                        rank.stacks.empty() ? "none: they come only from a live Python program, "
                                              "between init and shutdown"
                                            : rank.stacks);
    if (!text.ends_with('\n')) text += '\n';
  }
  return text;
}

}  // namespace

std::string format_as_table(const JobStatus& status, bool with_stacks) {
  std::vector<std::vector<std::string>> rows{
      {"RANK", "HOST", "PID", "STATE", "DONE", "LAST OPERATION", "WAITS IN"}};
  for (const RankStatus& rank : status.ranks) {
    rows.push_back({std::to_string(rank.rank), rank.host,
                    rank.pid == 0 ? "-" : std::to_string(rank.pid), rank.state,
                    std::to_string(rank.finished_count),
                    rank.last_finished.empty() ? "-" : printable(rank.last_finished.back()),
                    describe_wait(rank)});
  }
  std::string text =
      fmt::format("Job {}, running for {} s: {}\n{}", status.pid, status.milliseconds / 1000,
                  printable(quote_words(status.command)), format_table(rows));
  if (const RankStatus* awaited = status.most_awaited()) {
    text += fmt::format("The others wait most for rank {} on {}: about {:.1f} s so far.\n",
                        awaited->rank, awaited->host,
                        static_cast<double>(awaited->awaited_milliseconds) / 1e3);
  }
  if (!status.deadlock.empty()) text += status.deadlock + '\n';
  return with_stacks ? text + list_stacks(status) : text;
}

}  // namespace hvd::launcher
