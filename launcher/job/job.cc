#include "launcher/job/job.h"

#include <fmt/format.h>

#include <algorithm>
#include <csignal>
#include <deque>
#include <utility>

#include "common/error.h"
#include "launcher/job/agent_link.h"
#include "launcher/job/input_reader.h"
#include "launcher/job/launch_plan.h"
#include "launcher/job/signal_merger.h"
#include "launcher/job/supervisor.h"
#include "launcher/output/console.h"
#include "launcher/system/descriptors.h"
#include "launcher/system/signals.h"
#include "rendezvous/server.h"

namespace hvd::launcher {
namespace {

// How long an interrupted launcher still waits for its output to be read.
constexpr std::chrono::seconds kLastOutputWait{2};
// How long Ctrl-Z waits for hosts that do not answer.
constexpr std::chrono::seconds kSuspendWait{2};
// How long a scheduler may take to bring one signal to every host.
constexpr std::chrono::milliseconds kSchedulerSignalDelay{500};

std::vector<int> signals_to_watch() {
  std::vector<int> signals{SIGCHLD, SIGINT, SIGTERM, SIGQUIT, SIGUSR1, SIGUSR2};
  for (const int signal : {SIGHUP, SIGTSTP}) {
    if (!is_ignored(signal)) signals.push_back(signal);  // nohup must keep its meaning.
  }
  return signals;
}

Timeouts timeouts_for(const Options& options) {
  Timeouts timeouts{.grace = options.grace_period};
  // A suspect must still get its signal before the SIGKILL.
  timeouts.suspect = std::min(timeouts.suspect, timeouts.grace * 4 / 5);
  return timeouts;
}

class Job {
 public:
  explicit Job(const LaunchPlan& plan);

  int run();

 private:
  void start_agent(int host, const LinkSettings& settings);

  void on_agent_ready(int host, const std::string& address);
  void on_start_failure(int host, const std::string& error);
  void on_report(int host, const Report& report);
  void on(const report::Started& started);
  void on(const report::Output& output);
  void on(const report::InputTaken& taken);
  void on(const report::Exited& exited);
  void on(const report::Pong& pong);
  void on_agent_end(int host, const std::string& error);
  void on_signal(int signal);
  void act_on_signal(int signal);
  void stop_ranks();
  void suspend();
  void on_console_progress(Stream stream, int error);

  void supervise(const Event& event);
  void perform(const action::EndRank& end);
  void perform(const action::KillHost& kill);
  void perform(const action::Announce& announcement);
  void leave_if_done();

  void signal_ranks(int signal, bool to_group);
  void narrate(const std::string& text);
  AgentLink& agent_of(int rank) { return agents_[supervisor_.host_of(rank)]; }
  const std::string& host_name_of(int rank) { return plan_.layout[supervisor_.host_of(rank)].name; }

  LaunchPlan plan_;
  Supervisor supervisor_;
  rlimit agent_descriptor_limit_ = raise_descriptor_limit();
  Secret secret_ = Secret::generate();

  EventLoop loop_;
  SignalWatch signals_;
  SignalMerger signal_merger_;
  Server server_;
  Console console_;
  std::deque<AgentLink> agents_;  // By host.
  InputReader input_;
  Timer supervisor_timer_{loop_};
  Timer last_output_timer_{loop_};
  Timer suspend_timer_{loop_};

  int awaited_pongs_ = 0;
  bool was_interrupted_ = false;
  bool has_lost_output_ = false;
  bool has_given_verdict_ = false;
  bool is_leaving_ = false;
};

Job::Job(const LaunchPlan& plan)
    : plan_(plan),
      supervisor_(plan.layout, timeouts_for(plan.options)),
      signals_(loop_, signals_to_watch(), [this](int signal) { on_signal(signal); }),
      signal_merger_(loop_,
                     plan.options.scheduler == Scheduler::kNone ? Clock::duration::zero()
                                                                : kSchedulerSignalDelay,
                     [this](int signal) { act_on_signal(signal); }),
      server_(loop_.context(), plan.server_endpoint(), secret_, plan.options.process_count,
              plan.log),
      console_(loop_, plan.options,
               [this](Stream stream, int error) { on_console_progress(stream, error); }),
      input_(loop_, [this](const std::string& bytes) { agent_of(0).send(order::Input{bytes}); }) {}

int Job::run() {
  const LinkSettings settings{plan_.server_addresses(), server_.port(), secret_.text(),
                              plan_.start_limit, agent_descriptor_limit_};
  narrate(
      fmt::format("running '{}' in {}", fmt::join(plan_.options.command, "' '"), plan_.directory));
  narrate(
      fmt::format("the ranks meet at {}:{}", fmt::join(settings.addresses, " or "), settings.port));
  for (int host = 0; std::cmp_less(host, plan_.layout.size()); ++host) start_agent(host, settings);

  loop_.run();
  const int status = supervisor_.verdict().status;
  return status == 0 && has_lost_output_ ? 1 : status;
}

void Job::start_agent(int host, const LinkSettings& settings) {
  const Route& route = plan_.routes[host];
  const auto note = [this, &route](const std::string& text) { narrate(route.host + ": " + text); };
  if (!route.is_local()) note("starting its agent " + route.describe());
  AgentLink::Handlers handlers{
      .on_note = note,
      .on_ready = [this, host](const std::string& address) { on_agent_ready(host, address); },
      .on_start_failure =
          [this, host](const StartFailure& failure) { on_start_failure(host, failure.describe()); },
      .on_report = [this, host](const Report& report) { on_report(host, report); },
      .on_end = [this, host](const std::string& error) { on_agent_end(host, error); }};
  agents_.emplace_back(loop_, route, settings, std::move(handlers));
}

void Job::on_agent_ready(int host, const std::string& address) {
  const Route& route = plan_.routes[host];
  if (!route.is_local())
    narrate(fmt::format("{}: it reaches this host at {}", route.host, address));
  agents_[host].send(
      plan_.start_order(host, plan_.program_for(host, address, server_.port(), secret_.text())));
}

void Job::on_start_failure(int host, const std::string& error) {
  for (const Placement& place : plan_.layout[host].ranks) {
    server_.rank_exited(place.rank, plan_.layout[host].name, "was never started");
  }
  supervise(event::StartFailed{host, error});
}

void Job::on_report(int host, const Report& report) {
  if (const auto* signalled = std::get_if<report::Signalled>(&report)) {
    signal_merger_.add(signalled->signal, host);
  }
  const auto dispatch = [this, host](const auto& message) {
    if constexpr (requires { message.rank; }) {
      if (message.rank >= plan_.options.process_count ||
          supervisor_.host_of(message.rank) != host) {
        throw Error(ErrorKind::kProtocol, "it reported on a rank that is not its own");
      }
    }
    if constexpr (requires { this->on(message); }) this->on(message);
  };
  std::visit(dispatch, report);
}

void Job::on(const report::Started& started) {
  narrate(fmt::format("rank {} on {} is process {}", started.rank, host_name_of(started.rank),
                      started.pid));
}

void Job::on(const report::Output& output) {
  console_.relay({output.rank, output.stream}, output.bytes);
  if (console_.has_room(output.stream)) agent_of(output.rank).renew_credit(output.stream);
}

void Job::on(const report::InputTaken& /*taken*/) { input_.read_more(); }

void Job::on(const report::Exited& exited) {
  const std::string& host = host_name_of(exited.rank);
  console_.flush(exited.rank);
  if (!exited.status.is_success()) signal_merger_.flush();  // The signal is then the cause.
  narrate(fmt::format("rank {} on {} {}", exited.rank, host, exited.status.describe()));
  server_.rank_exited(exited.rank, host, exited.status.describe());
  supervise(event::RankExited{exited.rank, exited.status, server_.first_to_leave(exited.rank)});
}

void Job::on(const report::Pong& /*pong*/) {
  if (awaited_pongs_ == 0) return;  // It came too late.
  if (--awaited_pongs_ == 0) suspend();
}

void Job::on_agent_end(int host, const std::string& error) {
  for (const Placement& place : plan_.layout[host].ranks) {
    console_.flush(place.rank);
    if (supervisor_.is_running(place.rank)) {
      server_.rank_exited(place.rank, plan_.layout[host].name, "was lost with its agent");
    }
  }
  supervise(event::AgentEnded{host, error});
}

void Job::on_signal(int signal) {
  switch (signal) {
    case SIGCHLD:
      for (AgentLink& agent : agents_) agent.check_process();
      break;
    case SIGTSTP:
      stop_ranks();
      break;
    default:
      signal_merger_.add(signal, SignalMerger::kLauncher);
  }
}

void Job::act_on_signal(int signal) {
  if (signal == SIGUSR1 || signal == SIGUSR2) {
    // These would kill a rank's helpers, such as data loaders, which do not expect them.
    signal_ranks(signal, /*to_group=*/false);
  } else {
    was_interrupted_ = true;
    supervise(event::Interrupted{signal});
  }
}

// Our threads carry the orders to other hosts, so we stop only when those have arrived.
void Job::stop_ranks() {
  // The ranks have no terminal, so the kernel would discard a SIGTSTP.
  signal_ranks(SIGSTOP, /*to_group=*/true);
  awaited_pongs_ = 0;
  for (AgentLink& agent : agents_) {
    if (!agent.is_connected()) continue;
    agent.send(order::Ping{});
    ++awaited_pongs_;
  }
  suspend_timer_.set(Clock::now() + kSuspendWait, [this] { suspend(); });
}

void Job::suspend() {
  awaited_pongs_ = 0;
  suspend_timer_.cancel();
  suspend_this_process();
  signal_ranks(SIGCONT, /*to_group=*/true);
}

// A closed pipe ends the job, as it ends any program in a pipeline. A full disk should not cost a
// training run, so it only changes the exit status.
void Job::on_console_progress(Stream stream, int error) {
  if (error == EPIPE) {
    supervise(event::OutputClosed{});
  } else if (error != 0 && !std::exchange(has_lost_output_, true)) {
    const Error failure = system_error(fmt::format("write the ranks' {}", name_of(stream)), error);
    console_.say(Stream::kStderr, fmt::format("horovodrun: {}; output is lost", failure.what()));
  }
  for (const Stream each : kStreams) {
    if (!console_.has_room(each)) continue;
    for (AgentLink& agent : agents_) agent.renew_credit(each);
  }
  leave_if_done();
}

void Job::supervise(const Event& event) {
  for (const Action& action : supervisor_.handle(event, Clock::now())) {
    std::visit([this](const auto& step) { perform(step); }, action);
  }
  if (const auto deadline = supervisor_.next_deadline()) {
    supervisor_timer_.set(*deadline, [this] { supervise(event::TimePassed{}); });
  } else {
    supervisor_timer_.cancel();
  }
  leave_if_done();
}

void Job::perform(const action::EndRank& end) {
  AgentLink& agent = agent_of(end.rank);
  if (agent.is_starting()) {
    agent.call_off();
    loop_.poster()([this, host = supervisor_.host_of(end.rank)] { on_start_failure(host, ""); });
  } else {
    agent.send(order::Signal{.rank = end.rank, .signal = end.signal, .to_group = true});
  }
}

void Job::perform(const action::KillHost& kill) { agents_[kill.host].send(order::KillAll{}); }

void Job::perform(const action::Announce& announcement) {
  console_.say(Stream::kStdout, announcement.text);
}

void Job::leave_if_done() {
  if (!supervisor_.is_over()) return;
  signal_merger_.flush();
  if (!std::exchange(has_given_verdict_, true)) {
    for (const std::string& line : supervisor_.verdict().lines) console_.say(Stream::kStderr, line);
  }
  if (console_.is_idle()) {
    loop_.stop();
  } else if (was_interrupted_ && !std::exchange(is_leaving_, true)) {
    last_output_timer_.set(Clock::now() + kLastOutputWait, [this] { loop_.stop(); });
  }
}

void Job::signal_ranks(int signal, bool to_group) {
  for (int rank = 0; rank < plan_.options.process_count; ++rank) {
    agent_of(rank).send(order::Signal{rank, signal, to_group});
  }
}

void Job::narrate(const std::string& text) {
  if (plan_.options.verbose) console_.say(Stream::kStdout, "horovodrun: " + text);
}

}  // namespace

int run_job(const Options& options) {
  const LaunchPlan plan = LaunchPlan::make(options);
  ignore_signal(SIGPIPE);
  return Job(plan).run();
}

}  // namespace hvd::launcher
