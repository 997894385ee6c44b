#include "launcher/job/job.h"

#include <fmt/format.h>
#include <poll.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <chrono>
#include <condition_variable>
#include <csignal>
#include <functional>
#include <limits>
#include <map>
#include <memory>
#include <mutex>
#include <random>
#include <string>
#include <utility>

#include "common/error.h"
#include "common/overloaded.h"
#include "common/thread.h"
#include "launcher/agent/protocol.h"
#include "launcher/job/discovery.h"
#include "launcher/job/job_signals.h"
#include "launcher/job/launch_plan.h"
#include "launcher/job/mpi_exchange.h"
#include "launcher/job/resume_folder.h"
#include "launcher/job/status_server.h"
#include "launcher/output/console.h"
#include "launcher/output/last_lines.h"
#include "launcher/plan/grace_period.h"
#include "launcher/supervisor/supervisor.h"
#include "launcher/system/descriptors.h"
#include "launcher/system/event_loop.h"

namespace hvd::launcher {
namespace {

// ---- Creates the supervisor for a plan.

ElasticRules rules_for(const LaunchPlan& plan) {
  const ElasticOptions& elastic = plan.options.elastic;
  ElasticRules rules{.start_count = plan.options.process_count,
                     .min_count = elastic.min_count.value_or(plan.options.process_count),
                     .max_count = elastic.max_count.value_or(kMaxRanks),
                     .reset_limit = elastic.reset_limit,
                     .cooldown_seconds = elastic.cooldown_seconds,
                     .seed = std::random_device()()};
  const Environment environment = user_environment(plan.options, plan.inherited);
  if (const auto seconds =
          environment.integer(variables::kElasticTimeout, 0, std::numeric_limits<int>::max())) {
    rules.slot_timeout = std::chrono::seconds(*seconds);
  }
  if (environment.text(variables::kStartTimeout)) rules.start_limit = plan.start_limit;
  return rules;
}

// Throws if an environment variable is invalid.
Supervisor supervisor_for(const LaunchPlan& plan, const GracePeriods& grace) {
  Timeouts timeouts{
      .grace = grace.usual, .preemption = grace.after_preemption, .warning = grace.after_warning};
  // A suspected rank must still get its SIGTERM before the SIGKILL.
  timeouts.suspect =
      std::min(timeouts.suspect, timeouts.notice + Clock::duration(timeouts.grace) * 4 / 5);
  if (plan.options.elastic.is_on()) return {rules_for(plan), timeouts};
  return Supervisor(plan.layout, timeouts);
}

// ---- Reads the launcher's standard input from a thread of its own, a chunk at a time.

// The input is shared with the shell, so it must not be made non-blocking. A blocked read cannot be
// interrupted, so the thread runs until EOF or the end of the process.
class InputReader {
 public:
  // `on_chunk` runs on the loop: once at the start, and then once for each read_more(). Empty
  // `bytes` mean EOF.
  InputReader(EventLoop& loop, std::function<void(const std::string& bytes)> on_chunk);

  void read_more();

 private:
  class Demand;
  std::shared_ptr<Demand> demand_;
};

// We poll, since no event tells a background job that the shell has moved it to the foreground.
constexpr std::chrono::milliseconds kForegroundRetry{200};

bool reads_controlling_terminal() { return ::tcgetpgrp(STDIN_FILENO) >= 0; }

// This thread blocks SIGTTIN, so reading a terminal from the background fails with EIO instead of
// stopping the launcher. What was typed there stays for the shell.
std::string read_chunk() {
  std::string bytes(kChunkBytes, '\0');
  for (;;) {
    const ssize_t count = ::read(STDIN_FILENO, bytes.data(), bytes.size());
    if (count >= 0) return bytes.substr(0, static_cast<std::size_t>(count));
    const int error = errno;
    if (error == EIO && reads_controlling_terminal()) {
      std::this_thread::sleep_for(kForegroundRetry);
    } else if (error != EAGAIN && error != EINTR) {
      return {};  // For example under nohup, which leaves an unreadable stdin.
    }
    pollfd readable{.fd = STDIN_FILENO, .events = POLLIN};
    ::poll(&readable, 1, -1);
  }
}

class InputReader::Demand {
 public:
  void raise() {
    const std::scoped_lock lock(mutex_);
    is_raised_ = true;
    raised_.notify_one();
  }

  void await() {
    std::unique_lock lock(mutex_);
    raised_.wait(lock, [this] { return is_raised_; });
    is_raised_ = false;
  }

 private:
  std::mutex mutex_;
  std::condition_variable raised_;
  bool is_raised_ = false;
};

InputReader::InputReader(EventLoop& loop, std::function<void(const std::string&)> on_chunk)
    : demand_(std::make_shared<Demand>()) {
  auto read_on_demand = [demand = demand_, post = loop.poster(), deliver = std::move(on_chunk)] {
    for (;;) {
      const std::string bytes = read_chunk();
      post([deliver, bytes] { deliver(bytes); });
      if (bytes.empty()) return;
      demand->await();
    }
  };
  start_thread("hvd-input", std::move(read_on_demand)).detach();
}

void InputReader::read_more() { demand_->raise(); }

bool has_debugger_prompt(std::string_view output) {
  return std::ranges::any_of(std::array{"\n(Pdb) ", "\nipdb> "}, [output](std::string_view prompt) {
    return output.starts_with(prompt.substr(1)) || output.find(prompt) != std::string_view::npos;
  });
}

// How long an interrupted launcher still waits for its output to be read.
constexpr std::chrono::seconds kLastOutputWait{2};

class Job {
 public:
  explicit Job(LaunchPlan plan);

  int run();

 private:
  void discover_hosts();

  void on_report(int host, const Report& report);
  void on(const report::Started& started);
  void on(const report::Output& output);
  void on(const report::InputTaken& taken);
  void on(const report::Exited& exited);
  void on_pong(int host, const report::Pong& pong);
  void on_interrupt(int signal);
  void on_input(const std::string& bytes);
  void send_input();
  void on_event(const ServerEvent& event);
  void on_warning(const Warning& warning);
  void on_rank_frozen(int worker, const std::string& how);
  void on_rank_held(int worker);
  void on_host_lost(const event::AgentEnded& loss);
  void report_ranks_lost(int host, const std::string& how);
  void on_console_progress(Stream stream, int error);

  void supervise(const Event& event);
  void perform(const Action& action);
  void leave_if_done();
  void print_outcome();

  void log_verbose(const std::string& text);
  void warn(LogLevel level, const std::string& text);
  const WorkerTable& worker_table() const { return supervisor_.worker_table(); }

  LaunchPlan plan_;
  GracePeriods grace_ =
      resolve_grace_periods(plan_.options, plan_.inherited, reads_controlling_terminal());
  Supervisor supervisor_ = supervisor_for(plan_, grace_);
  rlimit agent_descriptor_limit_ = raise_descriptor_limit();
  Secret secret_ = Secret::generate();

  EventLoop loop_;
  Server server_;
  AgentConnections connections_;
  Watchdog watchdog_;
  JobSignals signals_;
  Console console_;
  InputReader input_;
  StatusService status_;
  MpiExchange mpi_;
  std::optional<Discovery> discovery_;
  Timer supervisor_timer_{loop_};
  Timer last_output_timer_{loop_};

  std::map<int, LastLines> last_errors_;         // By running worker.
  std::map<std::string, std::string> warnings_;  // The ranks' first warning on each topic.
  std::optional<order::Input> unsent_input_;
  bool has_input_worker_started_ = false;
  bool dies_with_batch_shell_ = dies_with_batch_shell(plan_.options, plan_.inherited);
  bool is_library_used_ = false;
  bool was_interrupted_ = false;
  bool has_lost_output_ = false;
  bool has_printed_outcome_ = false;
  bool is_leaving_ = false;
};

Job::Job(LaunchPlan plan)
    : plan_(std::move(plan)),
      server_(loop_.context(), plan_.server_endpoint(), secret_,
              plan_.options.elastic.is_on() ? std::nullopt
                                            : std::optional(worker_table().worker_count()),
              plan_.log, [this](const ServerEvent& event) { on_event(event); }),
      connections_(
          loop_, plan_, grace_.after_preemption,
          {plan_.server_addresses(), server_.port(), secret_.text(), plan_.start_limit,
           agent_descriptor_limit_, plan_.silence_limit},
          {.on_note = [this](const std::string& text) { log_verbose(text); },
           .on_warning = [this](const std::string& text) { warn(LogLevel::kWarning, text); },
           .on_start_failure =
               [this](int host, const std::string& error) {
                 report_ranks_lost(host, "was never started");
                 supervise(event::StartFailed{host, error});
               },
           .on_report = [this](int host, const Report& report) { on_report(host, report); },
           .on_end =
               [this](int host, const std::string& error) {
                 // An agent that has finished its work may still owe an answer from an outage.
                 if (error.empty() || !watchdog_.finds_lost(host)) on_host_lost({host, error});
               }}),
      watchdog_(loop_, plan_.silence_limit, worker_table(), connections_, server_,
                {[this](const event::AgentEnded& loss) { on_host_lost(loss); },
                 [this](int worker, const std::string& how) { on_rank_frozen(worker, how); },
                 [this](int worker) { on_rank_held(worker); }}),
      signals_(
          loop_, plan_.options.scheduler != Scheduler::kNone, worker_table(), connections_,
          watchdog_, [this](int signal) { on_interrupt(signal); },
          [this] { supervise(event::Warned{}); }),
      console_(loop_, plan_.options,
               [this](Stream stream, int error) { on_console_progress(stream, error); }),
      input_(loop_, [this](const std::string& bytes) { on_input(bytes); }),
      status_(loop_, plan_, worker_table(), server_,
              [this](int worker) { return watchdog_.is_stopped(worker); }),
      mpi_(loop_, worker_table(), {plan_.stall_warning, plan_.stall_shutdown},
           {.on_release =
                [this](const order::MpiRelease& release) {
                  for (const int host : worker_table().live_hosts())
                    connections_.send(host, release);
                },
            .on_warning = [this](const std::string& text) { warn(LogLevel::kWarning, text); },
            .on_failure = [this](const std::string& cause) { supervise(event::Aborted{cause}); }}) {
}

int Job::run() {
  log_verbose(
      fmt::format("running '{}' in {}", fmt::join(plan_.options.command, "' '"), plan_.directory));
  log_verbose(fmt::format("the ranks meet at {}:{}", fmt::join(plan_.server_addresses(), " or "),
                          server_.port()));
  if (plan_.options.elastic.discovery_script.empty()) {
    supervise(event::HostsListed{plan_.options.hosts});
  } else {
    discover_hosts();
  }
  loop_.run();
  const int status = supervisor_.outcome().status;
  return status == 0 && has_lost_output_ ? 1 : status;
}

void Job::discover_hosts() {
  const auto on_hosts = [this](const std::vector<Host>& hosts, const std::vector<Route>& routes) {
    log_verbose(fmt::format("discovered {} slots on {} hosts", total_slots(hosts), hosts.size()));
    connections_.add_routes(routes);
    supervise(event::HostsListed{hosts});
  };
  const auto on_failure = [this](const std::string& error, bool is_first_call) {
    if (is_first_call) return supervise(event::Aborted{error});
    warn(LogLevel::kWarning, error + ". Its last list of hosts still holds");
  };
  const auto on_warning = [this](const std::string& text) { warn(LogLevel::kWarning, text); };
  discovery_.emplace(loop_, plan_.options, plan_.start_limit,
                     Discovery::Handlers{on_hosts, on_failure, on_warning});
}

void Job::on_report(int host, const Report& report) {
  std::visit(
      Overloaded{[&](const report::Signalled& copy) { signals_.add_copy(copy.signal, host); },
                 [&](const report::Pong& pong) { on_pong(host, pong); },
                 [&](const report::LeftoversKilled& /*killed*/) {
                   supervise(event::LeftoversKilled{host});
                 },
                 [&](const auto& message) {
                   if constexpr (requires { message.worker; }) {
                     if (message.worker >= worker_table().worker_count() ||
                         worker_table()[message.worker].host != host) {
                       throw Error(ErrorKind::kProtocol,
                                   "it reported on a rank that is not its own");
                     }
                   }
                   if constexpr (requires { this->on(message); }) this->on(message);
                   if constexpr (requires { mpi_.on(message); }) mpi_.on(message);
                 }},
      report);
}

void Job::on(const report::Started& started) {
  status_.note_pid(started.worker, started.pid);
  log_verbose(
      fmt::format("{} is process {}", worker_table().describe(started.worker), started.pid));
  if (started.worker != plan_.options.stdin_rank) return;
  has_input_worker_started_ = true;
  send_input();
}

void Job::on(const report::Output& output) {
  const WorkerTable::Worker& worker = worker_table()[output.worker];
  console_.relay({output.worker, output.stream, worker.first_rank}, output.bytes);
  if (output.stream == Stream::kStderr && worker_table().is_running(output.worker)) {
    last_errors_[output.worker].add(output.bytes);
  }
  if (output.worker != plan_.options.stdin_rank && has_debugger_prompt(output.bytes)) {
    on_warning({"debugger without input",
                fmt::format("{} has entered a debugger, but gets no input. Pass --stdin {}, and "
                            "call breakpoint() on that rank alone",
                            worker_table().describe(output.worker), worker.first_rank)});
  }
  if (console_.has_room(output.stream)) connections_.renew_credit(worker.host, output.stream);
}

void Job::on(const report::InputTaken& /*taken*/) { input_.read_more(); }

void Job::on(const report::Exited& exited) {
  const int worker = exited.worker;
  if (!exited.status.is_success()) {
    if (watchdog_.finds_lost(worker_table()[worker].host)) return;
    signals_.flush();  // A pending signal is then the root cause.
  }
  console_.flush(worker, worker_table()[worker].first_rank);
  log_verbose(fmt::format("{} {}", worker_table().describe(worker), exited.status.describe()));
  server_.rank_exited(worker, worker_table().host_name_of(worker), exited.status.describe());
  supervise(event::RankExited{worker, exited.status, server_.first_to_leave(worker),
                              last_errors_[worker].lines()});
  last_errors_.erase(worker);
}

void Job::on_pong(int host, const report::Pong& pong) {
  if (pong.handles_sigterm && std::exchange(dies_with_batch_shell_, false)) {
    warn(LogLevel::kWarning,
         "a rank handles SIGTERM, but the batch script does not. When Slurm ends the job, it may "
         "then kill this host's ranks before they can save. Write 'exec horovodrun' in the script");
  }
  watchdog_.hear(host, pong);
}

void Job::on_interrupt(int signal) {
  was_interrupted_ = true;
  supervise(event::Interrupted{signal, std::ranges::count(grace_.preemption_signals, signal) > 0});
}

void Job::on_input(const std::string& bytes) {
  console_.note_input(bytes);
  unsent_input_ = order::Input{bytes};
  send_input();
}

// An agent drops the input that comes before its rank has started.
void Job::send_input() {
  if (!has_input_worker_started_ || !unsent_input_) return;
  connections_.send(worker_table()[plan_.options.stdin_rank].host, *unsent_input_);
  unsent_input_.reset();
}

void Job::on_event(const ServerEvent& event) {
  std::visit(
      Overloaded{
          [this](const server_event::Silent& silent) { watchdog_.explain(silent); },
          [this](const server_event::StacksReceived& stacks) { status_.note_stacks(stacks); },
          [this](const server_event::Notice& notice) { warn(notice.level, notice.text); },
          [this](const Warning& warning) { on_warning(warning); },
          [this](const auto& other) { this->supervise(other); }},
      event);
}

void Job::on_warning(const Warning& warning) {
  if (warnings_.emplace(warning.topic, warning.text).second) warn(LogLevel::kWarning, warning.text);
}

void Job::on_rank_frozen(int worker, const std::string& how) {
  server_.rank_exited(worker, worker_table().host_name_of(worker), how);
  supervise(event::RankFroze{worker, how, last_errors_[worker].lines()});
}

void Job::on_rank_held(int worker) {
  warn(LogLevel::kWarning, fmt::format("{} is held by a debugger, so the job waits for it",
                                       worker_table().describe(worker)));
}

void Job::on_host_lost(const event::AgentEnded& loss) {
  report_ranks_lost(loss.host, loss.is_unreachable ? "is lost with its host, which " + loss.error
                                                   : "was lost with its agent");
  supervise(loss);
}

void Job::report_ranks_lost(int host, const std::string& how) {
  for (const int worker : worker_table().running_on(host)) {
    console_.flush(worker, worker_table()[worker].first_rank);
    last_errors_.erase(worker);
    server_.rank_exited(worker, worker_table().host_name(host), how);
  }
}

// A closed pipe ends the job, as it ends any program in a pipeline. A full disk should not cost a
// training run, so it only changes the exit status.
void Job::on_console_progress(Stream stream, int error) {
  if (error == EPIPE) {
    supervise(event::OutputClosed{});
  } else if (error != 0 && !std::exchange(has_lost_output_, true)) {
    const Error failure = system_error(fmt::format("write the ranks' {}", name_of(stream)), error);
    console_.say(Stream::kStderr, own_line(fmt::format("{}; output is lost", failure.what())));
  }
  for (const Stream each : kStreams) {
    if (!console_.has_room(each)) continue;
    for (const int host : worker_table().live_hosts()) connections_.renew_credit(host, each);
  }
  leave_if_done();
}

void Job::supervise(const Event& event) {
  if (server_.has_had_ranks() && !std::exchange(is_library_used_, true)) {
    supervise(event::LibraryUsed{});
  }
  for (const Action& action : supervisor_.handle(event, Clock::now())) perform(action);
  if (const auto deadline = supervisor_.next_deadline()) {
    supervisor_timer_.set(*deadline, [this] { supervise(event::TimePassed{}); });
  } else {
    supervisor_timer_.cancel();
  }
  leave_if_done();
}

void Job::perform(const Action& action) {
  std::visit(
      Overloaded{
          [this](const action::StartRanks& start) { connections_.start_ranks(start); },
          [this](const action::EndRank& end) { signals_.end_rank(end); },
          [this](const action::RetireHost& retire) {
            connections_.send_or_cancel(retire.host, order::Retire{});
          },
          [this](const action::KillHost& kill) { connections_.send(kill.host, order::KillAll{}); },
          [this](const action::Announce& words) { console_.say(words.stream, words.text); },
          [this](const action::Form& form) { server_.form(form.workers); },
          [this](const action::Dismiss& dismiss) {
            server_.dismiss(dismiss.worker, dismiss.reason);
          },
          [this](const action::TellOfChange& change) {
            server_.announce({change.has_removals, change.has_additions});
          }},
      action);
}

void Job::leave_if_done() {
  if (!supervisor_.is_over()) return;
  signals_.flush();
  discovery_.reset();
  if (!has_printed_outcome_) print_outcome();
  if (console_.is_idle()) {
    loop_.stop();
  } else if (was_interrupted_ && !std::exchange(is_leaving_, true)) {
    last_output_timer_.set(Clock::now() + kLastOutputWait, [this] { loop_.stop(); });
  }
}

// The ranks' warnings are repeated before the very last line, which names the cause of a failure.
void Job::print_outcome() {
  const std::vector<std::string> lines = supervisor_.outcome().lines;
  for (std::size_t index = 0; index + 1 < lines.size(); ++index) {
    console_.say(Stream::kStderr, lines[index]);
  }
  for (const auto& [topic, text] : warnings_) warn(LogLevel::kWarning, text);
  if (supervisor_.outcome().status == 0 && !is_library_used_ && worker_table().worker_count() > 1 &&
      plan_.options.exported.contains(std::string(variables::kTorchBackend))) {
    warn(
        LogLevel::kWarning,
        "--torch-backend hvd had no effect. Either the script made no process group, and each rank "
        "has worked alone. Or the script's Python lacks Roundel or PyTorch 2.6, or "
        "TORCH_DEVICE_BACKEND_AUTOLOAD is 0");
  }
  if (!plan_.options.resume_directory.empty() && !was_resume_folder_used(plan_.options)) {
    warn(LogLevel::kWarning,
         "--resume-dir had no effect, since the ranks reached no function with hvd.elastic.run");
  }
  if (!lines.empty()) console_.say(Stream::kStderr, lines.back());
  has_printed_outcome_ = true;
}

void Job::log_verbose(const std::string& text) {
  if (plan_.options.verbose) console_.say(Stream::kStdout, own_line(text));
}

void Job::warn(LogLevel level, const std::string& text) {
  if (level < plan_.log_level || has_printed_outcome_) return;
  console_.say(Stream::kStderr,
               own_line((level == LogLevel::kError ? "ERROR: " : "WARNING: ") + text));
}

}  // namespace

int run_job(const Options& options) {
  LaunchPlan plan = LaunchPlan::make(options);
  ignore_signal(SIGPIPE);
  return Job(std::move(plan)).run();
}

}  // namespace hvd::launcher
