// Formats the status as JSON.
#include <nlohmann/json.hpp>

#include "launcher/status/job_status.h"

namespace hvd::launcher {
namespace {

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

}  // namespace hvd::launcher
