#include "launcher/cli/status.h"

#include <fmt/core.h>
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <map>
#include <nlohmann/json.hpp>

#include "common/error.h"
#include "common/printable.h"
#include "common/rank_tally.h"
#include "launcher/job/status_protocol.h"
#include "launcher/system/text.h"
#include "net/blocking_io.h"
#include "net/dial.h"
#include "net/frame.h"
#include "net/peer_identity.h"

namespace hvd::launcher {
namespace {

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
  if (with_stacks) object["stacks"] = rank.stacks.empty() ? Json() : Json(rank.stacks);
  return object;
}

}  // namespace

std::string format_as_json(const std::vector<JobStatus>& jobs, bool with_stacks) {
  Json list = Json::array();
  for (const JobStatus& job : jobs) {
    Json ranks = Json::array();
    for (const RankStatus& rank : job.ranks) ranks.push_back(describe(rank, with_stacks));
    const RankStatus* awaited = job.most_awaited();
    list.push_back({{"pid", job.pid},
                    {"command", job.command},
                    {"seconds", seconds(job.milliseconds)},
                    {"most_awaited_rank", awaited == nullptr ? Json() : Json(awaited->rank)},
                    {"deadlock", job.deadlock.empty() ? Json() : Json(job.deadlock)},
                    {"ranks", ranks}});
  }
  // Names and arguments need not be UTF-8.
  return Json{{"jobs", list}}.dump(2, ' ', false, Json::error_handler_t::replace) + '\n';
}

namespace {

constexpr std::chrono::seconds kAnswerLimit{8};
constexpr std::size_t kReadBytes = 16384;

// Returns no socket if the launcher has just exited.
Descriptor connect_to_launcher(const std::string& name) try {
  return connect_to(Endpoint::abstract(name), {Deadline::after(kAnswerLimit)});
} catch (const Error&) {
  return {};
}

JobStatus ask(const Descriptor& socket, bool with_stacks) {
  std::string request;
  append_frame(request, with_stacks ? kAskForStacks : "");
  const WaitLimit wait_limit{Deadline::after(kAnswerLimit)};
  send_all(socket, request, wait_limit);
  FrameDecoder decoder(kMaxStatusFrame);

  while (true) {
    if (const auto frame = decoder.next()) return decode_job_status(*frame);
    const std::string bytes = receive_some(socket, kReadBytes, wait_limit);
    if (bytes.empty()) throw Error(ErrorKind::kShutDown, "it has just ended");
    decoder.feed(bytes);
  }
}

}  // namespace

StatusAnswer ask_for_status(const StatusOptions& options) {
  StatusAnswer answer;
  std::vector<JobStatus> jobs;
  for (const std::string& name : list_status_sockets()) {
    const Descriptor socket = connect_to_launcher(name);
    if (!socket) continue;
    const auto pid = own_process_at(socket);
    if (!pid || options.pid.value_or(*pid) != *pid) continue;
    try {
      jobs.push_back(ask(socket, options.with_stacks));
    } catch (const Error& error) {
      if (error.kind() == ErrorKind::kShutDown) continue;
      answer.troubles.push_back(
          fmt::format("cannot ask job {}, which may be suspended: {}", *pid, error.what()));
    }
  }
  if (jobs.empty() && answer.troubles.empty()) {
    answer.troubles.push_back(fmt::format(
        "you have no job{} that was started on this machine. Ask where horovodrun itself runs",
        options.pid ? fmt::format(" {}", *options.pid) : ""));
  }
  std::ranges::sort(jobs, std::greater<>(), &JobStatus::milliseconds);
  if (options.as_json) return {format_as_json(jobs, options.with_stacks), answer.troubles};
  for (const JobStatus& job : jobs) {
    answer.text += (answer.text.empty() ? "" : "\n") + format_as_table(job, options.with_stacks);
  }
  return answer;
}

}  // namespace hvd::launcher
