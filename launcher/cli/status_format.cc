#include "launcher/cli/status_format.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <map>
#include <nlohmann/json.hpp>
#include <optional>

#include "common/printable.h"
#include "common/rank_tally.h"
#include "launcher/system/text.h"
#include "rendezvous/health/stall_inspector.h"

namespace hvd::launcher {
namespace {

// Computing, waiting and transferring. Nothing before a rank's first heartbeat.
std::optional<std::array<double, 3>> shares_of(const UsageTotals& usage) {
  if (usage.microseconds == 0) return std::nullopt;
  const auto share = [&](std::uint64_t part) {
    return static_cast<double>(part) / static_cast<double>(usage.microseconds);
  };
  const std::uint64_t blocked = usage.waiting_microseconds + usage.transfer_microseconds;
  return std::array{share(usage.microseconds - blocked), share(usage.waiting_microseconds),
                    share(usage.transfer_microseconds)};
}

// Per second, on the rank that does most: the others may have run out of data, or may not train.
std::optional<double> highest_rate(const JobStatus& status, std::uint64_t UsageTotals::* count) {
  std::optional<double> highest;
  for (const RankStatus& rank : status.ranks) {
    if (rank.recent.microseconds == 0) continue;
    const double rate = 1e6 * static_cast<double>(rank.recent.*count) /
                        static_cast<double>(rank.recent.microseconds);
    highest = std::max(highest.value_or(0), rate);
  }
  return highest;
}

// Formats the status as a table.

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

std::string describe_rates(const JobStatus& status) {
  const auto steps = highest_rate(status, &UsageTotals::steps);
  const auto operations = highest_rate(status, &UsageTotals::operations);
  if (!operations) return "";
  const auto show = [](double rate) { return fmt::format("{:.{}f}", rate, rate < 10 ? 2 : 1); };
  return fmt::format("{}{} operations a second\n", steps > 0 ? show(*steps) + " steps and " : "",
                     show(*operations));
}

}  // namespace

std::string format_as_table(const JobStatus& status, bool with_stacks) {
  std::vector<std::vector<std::string>> rows{{"RANK", "HOST", "PID", "STATE", "COMPUTE", "WAIT",
                                              "TRANSFER", "DONE", "LAST OPERATION", "WAITS IN"}};
  for (const RankStatus& rank : status.ranks) {
    const auto shares = shares_of(rank.recent);
    const auto percent = [&](std::size_t index) {
      return shares ? fmt::format("{:.0f}%", 100 * shares->at(index)) : "-";
    };
    rows.push_back({std::to_string(rank.rank), rank.host,
                    rank.pid == 0 ? "-" : std::to_string(rank.pid), rank.state, percent(0),
                    percent(1), percent(2), std::to_string(rank.finished_count),
                    rank.last_finished.empty() ? "-" : printable(rank.last_finished.back()),
                    describe_wait(rank)});
  }
  std::string text = fmt::format("Job {} on {}, running for {} s: {}\n{}{}",
                                 printable(id_of(status.identity)), printable(status.identity.host),
                                 status.milliseconds / 1000, printable(quote_words(status.command)),
                                 describe_rates(status), format_table(rows));
  if (const RankStatus* awaited = status.most_awaited()) {
    text += fmt::format("The others wait most for rank {} on {}: about {:.1f} s so far.\n",
                        awaited->rank, awaited->host,
                        static_cast<double>(awaited->awaited_milliseconds) / 1e3);
  }
  if (!status.deadlock.empty()) text += status.deadlock + '\n';
  if (!with_stacks) return text;
  std::map<int, std::string> stacks;
  for (const RankStatus& rank : status.ranks) stacks[rank.rank] = rank.stacks;
  return text + list_stacks(stacks);
}

namespace {

// Formats the status as JSON.

using Json = nlohmann::ordered_json;

double seconds(std::uint64_t milliseconds) { return static_cast<double>(milliseconds) / 1e3; }

Json describe(const RankStatus& rank, bool with_stacks) {
  Json waits = Json::array();
  for (const WaitStatus& wait : rank.waits) {
    waits.push_back({{"operation", wait.operation},
                     {"seconds", seconds(wait.milliseconds)},
                     {"missing_ranks", wait.missing_ranks},
                     {"missing_count", wait.missing_count}});
  }
  Json object{{"rank", rank.rank},
              {"tag", rank.tag},
              {"host", rank.host},
              {"pid", rank.pid == 0 ? Json() : Json(rank.pid)},
              {"state", rank.state},
              {"finished_operations", rank.finished_count},
              {"last_operations", rank.last_finished},
              {"pending_operations", rank.pending_count},
              {"waiting_on", waits},
              {"awaited_seconds", seconds(rank.awaited_milliseconds)}};
  const auto shares = shares_of(rank.recent);
  object["time_shares"] = shares ? Json{{"computing", (*shares)[0]},
                                        {"waiting", (*shares)[1]},
                                        {"transferring", (*shares)[2]}}
                                 : Json();
  if (with_stacks) object["stacks"] = rank.stacks.empty() ? Json() : Json(rank.stacks);
  return object;
}

}  // namespace

std::string format_as_json(const std::vector<JobStatus>& jobs, bool with_stacks, bool on_one_line) {
  Json list = Json::array();
  for (const JobStatus& job : jobs) {
    Json ranks = Json::array();
    for (const RankStatus& rank : job.ranks) ranks.push_back(describe(rank, with_stacks));
    const RankStatus* awaited = job.most_awaited();
    const auto rate = [&](std::uint64_t UsageTotals::* count) {
      const auto highest = highest_rate(job, count);
      return highest ? Json(*highest) : Json();
    };
    list.push_back({{"id", id_of(job.identity)},
                    {"host", job.identity.host},
                    {"pid", job.identity.pid},
                    {"command", job.command},
                    {"seconds", seconds(job.milliseconds)},
                    {"steps_per_second", rate(&UsageTotals::steps)},
                    {"operations_per_second", rate(&UsageTotals::operations)},
                    {"most_awaited_rank", awaited == nullptr ? Json() : Json(awaited->rank)},
                    {"deadlock", job.deadlock.empty() ? Json() : Json(job.deadlock)},
                    {"ranks", ranks}});
  }
  // Names and arguments need not be UTF-8.
  return Json{{"jobs", list}}.dump(on_one_line ? -1 : 2, ' ', false,
                                   Json::error_handler_t::replace) +
         '\n';
}

}  // namespace hvd::launcher
