#include "launcher/status/job_status.h"

#include <algorithm>

#include "common/record.h"

namespace hvd::launcher {

static auto fields_of(WaitStatus& it) {
  return std::tie(it.operation, it.milliseconds, it.missing_ranks, it.missing_count);
}
static auto fields_of(RankStatus& it) {
  return std::tie(it.rank, it.tag, it.host, it.pid, it.state, it.finished_count, it.last_finished,
                  it.pending_count, it.waits, it.awaited_milliseconds, it.stacks);
}
static auto fields_of(JobStatus& it) {
  return std::tie(it.pid, it.command, it.milliseconds, it.ranks, it.deadlock);
}

const RankStatus* JobStatus::most_awaited() const {
  const auto most = std::ranges::max_element(ranks, {}, &RankStatus::awaited_milliseconds);
  return most == ranks.end() || most->awaited_milliseconds == 0 ? nullptr : &*most;
}

std::string encode(const JobStatus& status) { return encode_record(status); }

JobStatus decode_job_status(std::string_view frame) { return decode_record<JobStatus>(frame); }

}  // namespace hvd::launcher
