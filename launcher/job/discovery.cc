#include "launcher/job/discovery.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <poll.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <csignal>
#include <optional>
#include <set>
#include <thread>
#include <utility>

#include "common/deadline.h"
#include "common/scope_exit.h"
#include "common/thread.h"
#include "launcher/output/last_lines.h"
#include "launcher/system/descriptors.h"
#include "launcher/system/process.h"
#include "launcher/system/text.h"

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

Hostfile DiscoveryScript::run() try {
  Hostfile listed = parse_discovered_hosts(capture_output(), default_slots_);
  for (std::string& warning : listed.warnings) warning.insert(0, "the host discovery script: ");
  return listed;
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
  for (const WaitLimit wait_limit{Deadline::after(time_limit_)}; !status;) {
    if (!wait_limit.has_time_left()) {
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

namespace {

constexpr std::chrono::seconds kPause{1};

}  // namespace

class Discovery::State : public std::enable_shared_from_this<State> {
 public:
  State(EventLoop& loop, Options options, std::chrono::seconds time_limit, Handlers handlers)
      : options_(std::move(options)),
        script_(options_.elastic, time_limit),
        post_(loop.poster()),
        handlers_(std::move(handlers)) {}

  void run() {
    while (!is_over_) {
      try {
        Hostfile listed = script_.run();
        report_warnings(listed.warnings);
        report(std::move(listed.hosts));
        last_error_.clear();
      } catch (const std::exception& error) {
        report_failure(error.what());
      }
      std::this_thread::sleep_for(kPause);
    }
  }

  void stop() {
    is_over_ = true;
    script_.cancel();
  }

 private:
  void report(std::vector<Host> hosts) {
    if (hosts == last_hosts_) return;
    std::set<std::pair<std::string, std::string>> known;
    for (const Host& host : last_hosts_.value_or(std::vector<Host>()))
      known.emplace(host.name, host.user);
    Layout fresh;
    for (const Host& host : hosts) {
      if (!known.contains({host.name, host.user}))
        fresh.push_back({.name = host.name, .user = host.user});
    }
    deliver([this, hosts, routes = plan_routes(options_, fresh, Environment::current())] {
      handlers_.on_hosts(hosts, routes);
    });
    last_hosts_ = std::move(hosts);
  }

  // Only the first run that has warnings reports them, since the script repeats them every second.
  void report_warnings(const std::vector<std::string>& warnings) {
    if (warnings.empty() || std::exchange(has_warned_, true)) return;
    for (const std::string& text : warnings) deliver([this, text] { handlers_.on_warning(text); });
  }

  void report_failure(const std::string& error) {
    if (std::exchange(last_error_, error) == error) return;
    deliver([this, error, is_first = !last_hosts_] { handlers_.on_failure(error, is_first); });
  }

  void deliver(Task task) {
    post_([self = shared_from_this(), run = std::move(task)] {
      if (!self->is_over_) run();
    });
  }

  const Options options_;
  DiscoveryScript script_;
  const EventLoop::Poster post_;
  const Handlers handlers_;
  std::atomic<bool> is_over_ = false;

  // Only the discovery thread uses these.
  std::optional<std::vector<Host>> last_hosts_;
  std::string last_error_;
  bool has_warned_ = false;
};

Discovery::Discovery(EventLoop& loop, const Options& options, std::chrono::seconds time_limit,
                     Handlers handlers)
    : state_(std::make_shared<State>(loop, options, time_limit, std::move(handlers))) {
  start_thread("hvd-discovery", [state = state_] { state->run(); }).detach();
}

Discovery::~Discovery() { state_->stop(); }

}  // namespace hvd::launcher
