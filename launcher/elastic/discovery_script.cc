#include "launcher/elastic/discovery_script.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <poll.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <optional>
#include <utility>

#include "common/patience.h"
#include "common/scope_exit.h"
#include "launcher/elastic/discovered_hosts.h"
#include "launcher/output/last_lines.h"
#include "launcher/plan/input_text.h"
#include "launcher/system/descriptors.h"
#include "launcher/system/spawn.h"

namespace hvd::launcher {
namespace {

constexpr std::size_t kMaxOutput = std::size_t{4} << 20;
// We poll for the script's exit, and do not wait for EOF: a child such as ssh's master may hold the
// pipe open.
constexpr int kLookMilliseconds = 10;

// Reads what the pipe holds now. At EOF, it marks the pipe so that poll() skips it.
std::string read_available(pollfd& pipe) {
  std::string bytes;
  std::array<char, 16384> buffer{};
  while (pipe.fd >= 0 && bytes.size() <= kMaxOutput) {
    const ssize_t count = ::read(pipe.fd, buffer.data(), buffer.size());
    if (count == 0) pipe.fd = -1;
    if (count <= 0) break;
    bytes.append(buffer.data(), count);
  }
  return bytes;
}

}  // namespace

DiscoveryScript::DiscoveryScript(const ElasticOptions& options, std::chrono::seconds time_limit)
    : command_(options.discovery_script),
      default_slots_(options.slots_per_host),
      time_limit_(time_limit) {}

std::vector<Host> DiscoveryScript::run() try {
  return parse_discovered_hosts(capture_output(), default_slots_);
} catch (const Error& error) {
  throw Error(ErrorKind::kSystem,
              fmt::format("the host discovery script failed: {}", error.what()));
}

void DiscoveryScript::cancel() {
  const std::scoped_lock lock(mutex_);
  is_cancelled_ = true;
  if (running_ != 0) ::kill(-running_, SIGKILL);
}

std::string DiscoveryScript::capture_output() {
  Pipe out = Pipe::open();
  Pipe err = Pipe::open();
  std::unique_lock lock(mutex_);
  if (is_cancelled_) throw Error(ErrorKind::kInterrupted, "the job has ended");
  running_ =
      spawn({.program = "/bin/sh",
             .arguments = {"sh", "-c", command_},
             .environment = Environment::current(),
             .standard_descriptors = {open_null_device().get(), out.writer.get(), err.writer.get()},
             .dies_with_parent = true});
  const ScopeExit end_it([&] {
    const pid_t script = std::exchange(running_, 0);
    if (script == 0) return;
    ::kill(-script, SIGKILL);
    lock.unlock();  // It may be stuck on a file server, and cancel() must not wait for that.
    wait_for(script);
  });
  out.writer.close();
  err.writer.close();
  std::array pipes{pollfd{out.reader.get(), POLLIN, 0}, pollfd{err.reader.get(), POLLIN, 0}};
  for (const pollfd& pipe : pipes) ::fcntl(pipe.fd, F_SETFL, O_NONBLOCK);

  std::string output;
  LastLines errors;
  std::optional<ExitStatus> status;
  for (const Patience patience{Deadline::after(time_limit_)}; !status;) {
    if (!patience.endures()) {
      throw input_error(fmt::format("it did not end within {} s", time_limit_.count()));
    }
    lock.unlock();
    ::poll(pipes.data(), pipes.size(), kLookMilliseconds);
    lock.lock();
    status = try_wait_for(running_);
    if (status) running_ = 0;
    output += read_available(pipes[0]);
    errors.add(read_available(pipes[1]));
    if (output.size() > kMaxOutput) throw input_error("it printed more than the limit of 4 MiB");
  }
  if (status->is_success()) return output;
  const std::vector<std::string> lines = errors.lines();
  throw input_error("it " + status->describe() + (lines.empty() ? "" : ": " + lines.back()));
}

}  // namespace hvd::launcher
