#include "launcher/agent/agent.h"

#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <filesystem>
#include <utility>

#include "common/cores.h"
#include "launcher/system/descendants.h"
#include "launcher/system/descriptors.h"
#include "launcher/system/spawn.h"

namespace hvd::launcher {
namespace {

// A process may be in a directory that it has no right to enter, as after sudo -u.
void enter_directory(const std::string& directory) {
  std::error_code unknown;
  if (std::filesystem::current_path(unknown) == directory) return;
  if (::chdir(directory.c_str()) != 0) {
    throw system_error(fmt::format("enter the directory '{}'", directory));
  }
}

}  // namespace

Agent::Agent(Descriptor orders, Descriptor reports)
    : rank_descriptor_limit_(raise_descriptor_limit()),
      launcher_(loop_.context(), std::move(orders), std::move(reports), kMaxAgentFrame,
                {.on_frame = [this](std::string_view frame) { on_frame(frame); },
                 .on_close = [this](const std::string& /*reason*/) { loop_.stop(); },
                 .on_drained =
                     [this] {
                       if (has_finished_) loop_.stop();
                     }}),
      signals_(loop_, {SIGCHLD}, [this](int /*signal*/) { collect_children(); }),
      output_(loop_, [this](report::Output output) { send(std::move(output)); }) {}

void Agent::run() {
  loop_.run();
  exterminate_descendants();
}

void Agent::on_frame(std::string_view frame) {
  if (has_finished_) return;
  try {
    std::visit([this](const auto& order) { obey(order); }, decode_order(frame));
  } catch (const std::exception& error) {
    // The pipes may have used up the descriptors that are needed to find the processes.
    output_.close_all();
    exterminate_descendants();
    finish(error.what());
  }
}

void Agent::obey(const order::Start& start) {
  if (std::exchange(has_started_, true) || start.program.command.empty()) {
    throw Error(ErrorKind::kProtocol, "the order to start makes no sense");
  }
  enter_directory(start.program.directory);
  const int cores = usable_cores();
  for (const Placement& place : start.host.ranks) start_rank(start, place, cores);
  collect_children();  // If none could start, no SIGCHLD is due.
}

void Agent::obey(const order::Signal& order) {
  const auto found = running_.find(order.rank);
  if (found == running_.end()) return;
  const pid_t pid = found->second;
  ::kill(order.to_group ? -pid : pid, order.signal);
  if (order.to_group && order.signal != SIGSTOP && order.signal != SIGCONT) {
    dismissed_groups_.insert(pid);
    ::kill(-pid, SIGCONT);  // A stopped process handles no signal.
  }
}

void Agent::obey(const order::KillAll& /*order*/) {
  is_killing_ = true;
  collect_children();
}

void Agent::obey(const order::Input& input) {
  if (input_) input_->feed(input.bytes);
}

void Agent::obey(const order::Credit& credit) { output_.grant(credit.stream, credit.bytes); }

void Agent::start_rank(const order::Start& start, const Placement& place, int cores) {
  const Descriptor input = open_input_for(place.rank);
  Pipe out = Pipe::open();
  Pipe err = Pipe::open();
  try {
    const pid_t pid =
        spawn({.program = start.program.command.front(),
               .arguments = start.program.command,
               .environment = rank_environment(start.program, start.host, place, cores),
               .standard_descriptors = {input.get(), out.writer.get(), err.writer.get()},
               .descriptor_limit = rank_descriptor_limit_,
               .dies_with_parent = true});
    running_.emplace(place.rank, pid);
    output_.add({place.rank, Stream::kStdout}, std::move(out.reader));
    output_.add({place.rank, Stream::kStderr}, std::move(err.reader));
    send(report::Started{place.rank, pid});
  } catch (const StartError& error) {
    send(report::Exited{place.rank, error.exit_status()});
  }
}

Descriptor Agent::open_input_for(int rank) {
  if (rank != 0) return open_null_device();
  Pipe pipe = Pipe::open();
  input_.emplace(loop_, std::move(pipe.writer), [this] { send(report::InputTaken{}); });
  return std::move(pipe.reader);
}

void Agent::collect_children() {
  if (has_finished_) return;
  if (!reap_children([this](pid_t pid, const ExitStatus& status) { on_exit(pid, status); })) {
    finish("");
  } else if (is_killing_) {
    kill_descendants();
  } else if (running_.empty() && !std::exchange(has_dismissed_strays_, true)) {
    dismiss_strays();
  }
}

void Agent::on_exit(pid_t pid, const ExitStatus& status) {
  const auto found = std::ranges::find(running_, pid, &decltype(running_)::value_type::second);
  if (found == running_.end()) return;  // An orphan that we adopted.
  const int rank = found->first;
  running_.erase(found);
  output_.drain(rank);
  send(report::Exited{rank, status});
}

// What the ranks left behind gets the same chance to end well: it may be the real program, still
// saving its state, whose wrapper script died first.
void Agent::dismiss_strays() {
  for (const ProcessEntry& stray : list_descendants()) {
    if (dismissed_groups_.contains(stray.group)) continue;
    ::kill(stray.pid, SIGTERM);
    ::kill(stray.pid, SIGCONT);
  }
}

void Agent::finish(std::string error) {
  output_.close_all();
  send(report::Finished{std::move(error)});
  has_finished_ = true;
  if (launcher_.queued_bytes() == 0) loop_.stop();
}

void Agent::send(const Report& report) {
  if (!has_finished_) launcher_.send(encode(report));
}

}  // namespace hvd::launcher
