#include "launcher/job/job.h"

#include <fmt/format.h>

#include <csignal>
#include <map>
#include <utility>

#include "common/error.h"
#include "common/overloaded.h"
#include "launcher/elastic/discovery.h"
#include "launcher/job/input_reader.h"
#include "launcher/job/job_signals.h"
#include "launcher/job/mpi_exchange.h"
#include "launcher/job/supervision.h"
#include "launcher/output/console.h"
#include "launcher/output/last_lines.h"
#include "launcher/status/status_service.h"
#include "launcher/system/descriptors.h"

namespace hvd::launcher {
namespace {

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
  void on_news(const News& news);
  void on_warning(const Warning& warning);
  void on_rank_frozen(int worker, const std::string& how);
  void on_host_lost(const event::AgentEnded& loss);
  void write_off(int host, const std::string& how);
  void on_console_progress(Stream stream, int error);

  void supervise(const Event& event);
  void perform(const Action& action);
  void leave_if_done();
  void give_verdict();

  void narrate(const std::string& text);
  void warn(LogLevel level, const std::string& text);
  const Crew& crew() const { return supervisor_.crew(); }

  LaunchPlan plan_;
  Supervisor supervisor_ = supervisor_for(plan_);
  rlimit agent_descriptor_limit_ = raise_descriptor_limit();
  Secret secret_ = Secret::generate();

  EventLoop loop_;
  Server server_;
  Fleet fleet_;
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
  bool is_library_used_ = false;
  bool was_interrupted_ = false;
  bool has_lost_output_ = false;
  bool has_given_verdict_ = false;
  bool is_leaving_ = false;
};

Job::Job(LaunchPlan plan)
    : plan_(std::move(plan)),
      server_(loop_.context(), plan_.server_endpoint(), secret_,
              plan_.options.elastic.is_on() ? std::nullopt : std::optional(crew().worker_count()),
              plan_.log, [this](const News& news) { on_news(news); }),
      fleet_(loop_, plan_,
             {plan_.server_addresses(), server_.port(), secret_.text(), plan_.start_limit,
              agent_descriptor_limit_, plan_.silence_limit},
             {.on_note = [this](const std::string& text) { narrate(text); },
              .on_start_failure =
                  [this](int host, const std::string& error) {
                    write_off(host, "was never started");
                    supervise(event::StartFailed{host, error});
                  },
              .on_report = [this](int host, const Report& report) { on_report(host, report); },
              .on_end =
                  [this](int host, const std::string& error) {
                    if (!watchdog_.finds_lost(host)) on_host_lost({host, error});
                  }}),
      watchdog_(loop_, plan_.silence_limit, crew(), fleet_, server_,
                {[this](const event::AgentEnded& loss) { on_host_lost(loss); },
                 [this](int worker, const std::string& how) { on_rank_frozen(worker, how); }}),
      signals_(loop_, plan_.options.scheduler != Scheduler::kNone, crew(), fleet_, watchdog_,
               [this](int signal) {
                 was_interrupted_ = true;
                 supervise(event::Interrupted{signal});
               }),
      console_(loop_, plan_.options,
               [this](Stream stream, int error) { on_console_progress(stream, error); }),
      input_(loop_, [this](const std::string& bytes) { fleet_.send(0, order::Input{bytes}); }),
      status_(loop_, plan_.options.command, crew(), server_,
              [this](int worker) { return watchdog_.is_stopped(worker); }),
      mpi_(loop_, crew(), {plan_.stall_warning, plan_.stall_shutdown},
           {.on_release =
                [this](const order::MpiRelease& release) {
                  for (const int host : crew().live_hosts()) fleet_.send(host, release);
                },
            .on_warning = [this](const std::string& text) { warn(LogLevel::kWarning, text); },
            .on_failure = [this](const std::string& cause) { supervise(event::Aborted{cause}); }}) {
}

int Job::run() {
  narrate(
      fmt::format("running '{}' in {}", fmt::join(plan_.options.command, "' '"), plan_.directory));
  narrate(fmt::format("the ranks meet at {}:{}", fmt::join(plan_.server_addresses(), " or "),
                      server_.port()));
  if (plan_.options.elastic.discovery_script.empty()) {
    supervise(event::HostsListed{plan_.options.hosts});
  } else {
    discover_hosts();
  }
  loop_.run();
  const int status = supervisor_.verdict().status;
  return status == 0 && has_lost_output_ ? 1 : status;
}

void Job::discover_hosts() {
  const auto on_hosts = [this](const std::vector<Host>& hosts, const std::vector<Route>& routes) {
    narrate(fmt::format("discovered {} slots on {} hosts", total_slots(hosts), hosts.size()));
    fleet_.add_routes(routes);
    supervise(event::HostsListed{hosts});
  };
  const auto on_failure = [this](const std::string& error, bool is_first_call) {
    if (is_first_call) return supervise(event::Aborted{error});
    warn(LogLevel::kWarning, error + ". Its last list of hosts still holds");
  };
  discovery_.emplace(loop_, plan_.options, plan_.start_limit,
                     Discovery::Handlers{on_hosts, on_failure});
}

void Job::on_report(int host, const Report& report) {
  std::visit(
      Overloaded{
          [&](const report::Signalled& copy) { signals_.add_copy(copy.signal, host); },
          [&](const report::Pong& pong) { watchdog_.hear(host, pong); },
          [&](const auto& message) {
            if constexpr (requires { message.worker; }) {
              if (message.worker >= crew().worker_count() || crew()[message.worker].host != host) {
                throw Error(ErrorKind::kProtocol, "it reported on a rank that is not its own");
              }
            }
            if constexpr (requires { this->on(message); }) this->on(message);
            if constexpr (requires { mpi_.on(message); }) mpi_.on(message);
          }},
      report);
}

void Job::on(const report::Started& started) {
  status_.note_pid(started.worker, started.pid);
  narrate(fmt::format("{} is process {}", crew().describe(started.worker), started.pid));
}

void Job::on(const report::Output& output) {
  const Crew::Worker& worker = crew()[output.worker];
  console_.relay({output.worker, output.stream, worker.first_rank}, output.bytes);
  if (output.stream == Stream::kStderr && crew().is_running(output.worker)) {
    last_errors_[output.worker].add(output.bytes);
  }
  if (console_.has_room(output.stream)) fleet_.renew_credit(worker.host, output.stream);
}

void Job::on(const report::InputTaken& /*taken*/) { input_.read_more(); }

void Job::on(const report::Exited& exited) {
  const int worker = exited.worker;
  if (!exited.status.is_success()) {
    if (watchdog_.finds_lost(crew()[worker].host)) return;
    signals_.flush();  // A pending signal is then the root cause.
  }
  console_.flush(worker, crew()[worker].first_rank);
  narrate(fmt::format("{} {}", crew().describe(worker), exited.status.describe()));
  server_.rank_exited(worker, crew().host_name_of(worker), exited.status.describe());
  supervise(event::RankExited{worker, exited.status, server_.first_to_leave(worker),
                              last_errors_[worker].lines()});
  last_errors_.erase(worker);
}

void Job::on_news(const News& news) {
  std::visit(Overloaded{[this](const news::Silent& silent) { watchdog_.explain(silent); },
                        [this](const news::StacksCame& stacks) { status_.note_stacks(stacks); },
                        [this](const news::Notice& notice) { warn(notice.level, notice.text); },
                        [this](const Warning& warning) { on_warning(warning); },
                        [this](const auto& other) { this->supervise(other); }},
             news);
}

void Job::on_warning(const Warning& warning) {
  if (warnings_.emplace(warning.topic, warning.text).second) warn(LogLevel::kWarning, warning.text);
}

void Job::on_rank_frozen(int worker, const std::string& how) {
  server_.rank_exited(worker, crew().host_name_of(worker), how);
  supervise(event::RankFroze{worker, how, last_errors_[worker].lines()});
}

void Job::on_host_lost(const event::AgentEnded& loss) {
  write_off(loss.host, loss.is_unreachable ? "is lost with its host, which " + loss.error
                                           : "was lost with its agent");
  supervise(loss);
}

void Job::write_off(int host, const std::string& how) {
  for (const int worker : crew().running_on(host)) {
    console_.flush(worker, crew()[worker].first_rank);
    last_errors_.erase(worker);
    server_.rank_exited(worker, crew().host_name(host), how);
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
    for (const int host : crew().live_hosts()) fleet_.renew_credit(host, each);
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
      Overloaded{[this](const action::StartRanks& start) { fleet_.start_ranks(start); },
                 [this](const action::EndRank& end) {
                   fleet_.send_or_call_off(
                       crew()[end.worker].host,
                       order::Signal{end.worker, end.signal, /*to_group=*/true});
                 },
                 [this](const action::RetireHost& retire) {
                   fleet_.send_or_call_off(retire.host, order::Retire{});
                 },
                 [this](const action::KillHost& kill) { fleet_.send(kill.host, order::KillAll{}); },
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
  if (!has_given_verdict_) give_verdict();
  if (console_.is_idle()) {
    loop_.stop();
  } else if (was_interrupted_ && !std::exchange(is_leaving_, true)) {
    last_output_timer_.set(Clock::now() + kLastOutputWait, [this] { loop_.stop(); });
  }
}

// The ranks' warnings are repeated before the very last line, which names the cause of a failure.
void Job::give_verdict() {
  const std::vector<std::string> lines = supervisor_.verdict().lines;
  for (std::size_t index = 0; index + 1 < lines.size(); ++index) {
    console_.say(Stream::kStderr, lines[index]);
  }
  for (const auto& [topic, text] : warnings_) warn(LogLevel::kWarning, text);
  if (!lines.empty()) console_.say(Stream::kStderr, lines.back());
  has_given_verdict_ = true;
}

void Job::narrate(const std::string& text) {
  if (plan_.options.verbose) console_.say(Stream::kStdout, own_line(text));
}

void Job::warn(LogLevel level, const std::string& text) {
  if (level < plan_.log_level || has_given_verdict_) return;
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
