#include "launcher/job/status_protocol.h"

#include <fmt/core.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <set>

#include "common/wire.h"
#include "launcher/system/descriptors.h"
#include "launcher/system/text.h"
#include "net/handshake.h"

namespace hvd {

static auto fields_of(UsageTotals& it) {
  return std::tie(it.microseconds, it.waiting_microseconds, it.transfer_microseconds, it.steps,
                  it.operations);
}

}  // namespace hvd

namespace hvd::launcher {

static auto fields_of(WaitStatus& it) {
  return std::tie(it.operation, it.milliseconds, it.missing_ranks, it.missing_count);
}
static auto fields_of(RankStatus& it) {
  return std::tie(it.rank, it.tag, it.host, it.pid, it.state, it.finished_count, it.last_finished,
                  it.pending_count, it.waits, it.awaited_milliseconds, it.stacks, it.recent);
}
static auto fields_of(JobStatus& it) {
  return std::tie(it.identity, it.command, it.milliseconds, it.ranks, it.deadlock);
}

const RankStatus* JobStatus::most_awaited() const {
  const auto most = std::ranges::max_element(ranks, {}, &RankStatus::awaited_milliseconds);
  return most == ranks.end() || most->awaited_milliseconds == 0 ? nullptr : &*most;
}

std::string encode(const JobStatus& status) { return encode_record(status); }

JobStatus decode_job_status(std::string_view frame) { return decode_record<JobStatus>(frame); }

namespace {

std::string name_prefix() {
  return fmt::format("hvd-status-{}-{}-", kProtocolVersion, ::geteuid());
}

}  // namespace

// The token is random, so that nobody can take the name first.
Endpoint status_socket_of(const std::string& token) {
  return Endpoint::abstract(name_prefix() + token);
}

std::vector<std::string> list_local_tokens() {
  const std::string table = read_file_or_nothing("/proc/net/unix");
  const std::string mark = " @" + name_prefix();
  std::set<std::string> names;  // A set, since each open connection repeats its listener's name.
  for (const std::string_view line : split_at(table, '\n')) {
    const std::size_t found = line.find(mark);
    if (found != std::string_view::npos) names.emplace(line.substr(found + mark.size()));
  }
  return {names.begin(), names.end()};
}

}  // namespace hvd::launcher
