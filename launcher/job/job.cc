#include "launcher/job/job.h"

#include <fmt/format.h>

#include <csignal>
#include <deque>
#include <filesystem>
#include <utility>

#include "common/error.h"
#include "common/log.h"
#include "common/variables.h"
#include "launcher/job/agent_link.h"
#include "launcher/job/input_reader.h"
#include "launcher/job/locality.h"
#include "launcher/job/supervisor.h"
#include "launcher/output/console.h"
#include "launcher/system/descriptors.h"
#include "launcher/system/signals.h"
#include "rendezvous/server.h"

namespace hvd::launcher {
namespace {

// How long an interrupted launcher still waits for its output to be read.
constexpr std::chrono::seconds kLastOutputWait{2};

std::vector<int> signals_to_watch() {
  std::vector<int> signals{SIGCHLD, SIGINT, SIGTERM, SIGQUIT, SIGUSR1, SIGUSR2};
  for (const int signal : {SIGHUP, SIGTSTP}) {
    if (!is_ignored(signal)) signals.push_back(signal);  // nohup must keep its meaning.
  }
  return signals;
}

Log log_for(const Environment& environment) {
  const auto level = parse_log_level(environment.text(variables::kLogLevel).value_or(""));
  return Log(level.value_or(LogLevel::kWarning),
             !environment.toggle(variables::kLogHideTime).value_or(false));
}

std::string working_directory() {
  std::error_code error;
  std::string directory = std::filesystem::current_path(error);
  if (error) throw system_error("find the working directory", error.value());
  return directory;
}

void require_this_machine(const std::string& host) {
  std::string finding = "it is another machine";
  try {
    if (is_this_machine(host)) return;
  } catch (const Error& error) {
    finding = error.what();
  }
  throw Error(ErrorKind::kInvalidArgument,
              fmt::format("cannot use host '{}': {}. This version starts ranks only on the machine "
                          "that runs horovodrun",
                          host, finding));
}

class Job {
 public:
  Job(const Options& options, Layout layout);

  int run();

 private:
  void start_agent(int host, const Program& program);

  void on_report(int host, const Report& report);
  void on(const report::Started& started);
  void on(const report::Output& output);
  void on(const report::InputTaken& taken);
  void on(const report::Exited& exited);
  void on_agent_end(int host, const std::string& error);
  void on_signal(int signal);
  void on_console_progress(Stream stream, int error);

  void supervise(const Event& event);
  void perform(const action::EndRank& end);
  void perform(const action::KillHost& kill);
  void perform(const action::Announce& announcement);
  void leave_if_done();

  void signal_ranks(int signal, bool to_group);
  void narrate(const std::string& text);
  AgentLink& agent_of(int rank) { return agents_[supervisor_.host_of(rank)]; }
  const std::string& host_name_of(int rank) { return layout_[supervisor_.host_of(rank)].name; }

  Options options_;
  Layout layout_;
  Supervisor supervisor_;
  rlimit agent_descriptor_limit_ = raise_descriptor_limit();
  Secret secret_ = Secret::generate();
  Endpoint endpoint_ = Endpoint::loopback();

  EventLoop loop_;
  SignalWatch signals_;
  Server server_;
  Console console_;
  std::deque<AgentLink> agents_;  // By host.
  InputReader input_;
  Timer supervisor_timer_{loop_};
  Timer last_output_timer_{loop_};

  bool was_interrupted_ = false;
  bool has_lost_output_ = false;
  bool has_given_verdict_ = false;
  bool is_leaving_ = false;
};

Job::Job(const Options& options, Layout layout)
    : options_(options),
      layout_(std::move(layout)),
      supervisor_(layout_),
      signals_(loop_, signals_to_watch(), [this](int signal) { on_signal(signal); }),
      server_(loop_.context(), endpoint_, secret_, options.process_count,
              log_for(user_environment(options, Environment::current()))),
      console_(loop_, options,
               [this](Stream stream, int error) { on_console_progress(stream, error); }),
      input_(loop_, [this](const std::string& bytes) { agent_of(0).send(order::Input{bytes}); }) {}

int Job::run() {
  const Meeting meeting{endpoint_.host(), server_.port(), "lo", secret_.text()};
  const Program program =
      plan_program(options_, Environment::current(), working_directory(), meeting);
  narrate(fmt::format("running '{}' in {}", fmt::join(program.command, "' '"), program.directory));
  narrate(fmt::format("the ranks meet at {}:{}", meeting.address, meeting.port));
  for (int host = 0; std::cmp_less(host, layout_.size()); ++host) start_agent(host, program);

  loop_.run();
  const int status = supervisor_.verdict().status;
  return status == 0 && has_lost_output_ ? 1 : status;
}

void Job::start_agent(int host, const Program& program) {
  AgentLink::Handlers handlers{
      .on_report = [this, host](const Report& report) { on_report(host, report); },
      .on_end = [this, host](const std::string& error) { on_agent_end(host, error); }};
  agents_.emplace_back(loop_, start_local_agent(agent_descriptor_limit_), std::move(handlers))
      .send(order::Start{program, layout_[host]});
}

void Job::on_report(int host, const Report& report) {
  const auto dispatch = [this, host](const auto& message) {
    if constexpr (requires { message.rank; }) {
      if (message.rank >= options_.process_count || supervisor_.host_of(message.rank) != host) {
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
  narrate(fmt::format("rank {} on {} {}", exited.rank, host, exited.status.describe()));
  server_.rank_exited(exited.rank, host, exited.status.describe());
  supervise(event::RankExited{exited.rank, exited.status, server_.first_to_leave()});
}

void Job::on_agent_end(int host, const std::string& error) {
  for (const Placement& place : layout_[host].ranks) {
    console_.flush(place.rank);
    if (supervisor_.is_running(place.rank)) {
      server_.rank_exited(place.rank, layout_[host].name, "was lost with its agent");
    }
  }
  supervise(event::AgentEnded{host, error});
}

void Job::on_signal(int signal) {
  switch (signal) {
    case SIGCHLD:
      for (AgentLink& agent : agents_) agent.check_process();
      break;
    case SIGUSR1:
    case SIGUSR2:
      // These would kill a rank's helpers, such as data loaders, which do not expect them.
      signal_ranks(signal, /*to_group=*/false);
      break;
    case SIGTSTP:
      // The ranks have no terminal, so the kernel would discard a SIGTSTP.
      signal_ranks(SIGSTOP, /*to_group=*/true);
      suspend_this_process();
      signal_ranks(SIGCONT, /*to_group=*/true);
      break;
    default:
      was_interrupted_ = true;
      supervise(event::Interrupted{signal});
  }
}

// A closed pipe ends the job, as it ends any program in a pipeline. A full disk should not cost a
// training run, so it only changes the exit status.
void Job::on_console_progress(Stream stream, int error) {
  if (error == EPIPE) {
    supervise(event::OutputClosed{});
  } else if (error != 0 && !std::exchange(has_lost_output_, true)) {
    const Error failure = system_error(fmt::format("write to {}", name_of(stream)), error);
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
  agent_of(end.rank).send(order::Signal{.rank = end.rank, .signal = end.signal, .to_group = true});
}

void Job::perform(const action::KillHost& kill) { agents_[kill.host].send(order::KillAll{}); }

void Job::perform(const action::Announce& announcement) {
  console_.say(Stream::kStdout, announcement.text);
}

void Job::leave_if_done() {
  if (!supervisor_.is_over()) return;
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
  for (int rank = 0; rank < options_.process_count; ++rank) {
    agent_of(rank).send(order::Signal{rank, signal, to_group});
  }
}

void Job::narrate(const std::string& text) {
  if (options_.verbose) console_.say(Stream::kStdout, "horovodrun: " + text);
}

}  // namespace

int run_job(const Options& options) {
  Layout layout = place_ranks(options.hosts, options.process_count);
  for (const HostLayout& host : layout) require_this_machine(host.name);
  ignore_signal(SIGPIPE);
  return Job(options, std::move(layout)).run();
}

}  // namespace hvd::launcher
