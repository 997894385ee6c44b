#include "launcher/job/agent_link.h"

#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <utility>

#include "launcher/agent/agent_main.h"
#include "launcher/system/spawn.h"

namespace hvd::launcher {
namespace {

// The keeper passes on the agent's end as a shell would.
ExitStatus agent_status(const ExitStatus& keeper) {
  return keeper.code > 128 ? ExitStatus{.signal = keeper.code - 128} : keeper;
}

}  // namespace

AgentProcess start_local_agent(const rlimit& descriptor_limit) {
  std::array<int, 2> ends{};
  if (::socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    throw system_error("connect to an agent");
  }
  Descriptor ours(ends[0]);
  const Descriptor theirs(ends[1]);
  // This path leads to our own code even if the file has been replaced by an upgrade.
  const pid_t pid = spawn({.program = "/proc/self/exe",
                           .arguments = {kAgentName, std::string(kAgentArgument)},
                           .environment = Environment::current(),
                           .standard_descriptors = {theirs.get(), theirs.get(), STDERR_FILENO},
                           .descriptor_limit = descriptor_limit});
  return {pid, std::move(ours)};
}

AgentLink::AgentLink(EventLoop& loop, AgentProcess process, Handlers handlers)
    : pid_(process.pid),
      handlers_(std::move(handlers)),
      channel_(std::make_unique<Channel>(
          loop.context(), std::move(process.socket), kMaxAgentFrame,
          Channel::Handlers{.on_frame = [this](std::string_view frame) { on_frame(frame); },
                            .on_close = [this](const std::string& why) { on_close(why); }})) {}

void AgentLink::send(const Order& order) {
  if (channel_) channel_->send(encode(order));
}

void AgentLink::renew_credit(Stream stream) {
  if (used_credit_[stream] < kOutputWindow / 2) return;
  send(order::Credit{stream, std::exchange(used_credit_[stream], 0)});
}

void AgentLink::check_process() {
  if (channel_ || has_ended_) return;
  const auto status = try_wait_for(pid_);
  if (!status) return;
  has_ended_ = true;
  if (finished_) {
    handlers_.on_end(finished_->error);
  } else {
    handlers_.on_end(status->is_success() ? close_reason_
                                          : "it " + agent_status(*status).describe());
  }
}

void AgentLink::on_frame(std::string_view frame) {
  const Report report = decode_report(frame);
  if (const auto* finished = std::get_if<report::Finished>(&report)) {
    finished_ = *finished;
    return;
  }
  if (const auto* output = std::get_if<report::Output>(&report)) {
    used_credit_[output->stream] += static_cast<int>(output->bytes.size());
  }
  handlers_.on_report(report);
}

void AgentLink::on_close(const std::string& reason) {
  close_reason_ = reason;
  channel_.reset();
  check_process();
}

}  // namespace hvd::launcher
