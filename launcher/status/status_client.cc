#include "launcher/status/status_client.h"

#include <fmt/core.h>
#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>

#include "common/error.h"
#include "launcher/status/job_status.h"
#include "launcher/status/status_socket.h"
#include "rendezvous/dial.h"
#include "rendezvous/frame.h"

namespace hvd::launcher {
namespace {

constexpr std::chrono::seconds kAnswerLimit{8};

JobStatus ask(const Descriptor& socket, bool with_stacks) {
  std::string request;
  append_frame(request, with_stacks ? kAskForStacks : "");
  ::send(socket.get(), request.data(), request.size(), MSG_NOSIGNAL);
  const Patience patience{Deadline::after(kAnswerLimit)};
  FrameDecoder decoder(kMaxStatusFrame);
  std::array<char, 16384> buffer{};
  while (true) {
    if (const auto frame = decoder.next()) return decode_job_status(*frame);
    await_socket(socket, POLLIN, patience);
    const ssize_t count = ::recv(socket.get(), buffer.data(), buffer.size(), 0);
    if (count <= 0) throw Error(ErrorKind::kShutDown, "it has just ended");
    decoder.feed({buffer.data(), static_cast<std::size_t>(count)});
  }
}

}  // namespace

StatusAnswer ask_for_status(const StatusOptions& options) {
  StatusAnswer answer;
  std::vector<JobStatus> jobs;
  for (const std::string& name : list_status_sockets()) {
    const Endpoint endpoint = Endpoint::abstract(name);
    const Descriptor socket = endpoint.open_socket();
    if (try_connect(socket, endpoint, {}) != 0) continue;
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
