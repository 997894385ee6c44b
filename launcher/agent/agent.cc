#include "launcher/agent/agent.h"

#include <poll.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <utility>

#include "common/cores.h"
#include "common/environment.h"
#include "common/variables.h"
#include "launcher/agent/agent_main.h"
#include "launcher/agent/inspection.h"
#include "launcher/agent/mpi_variables.h"
#include "launcher/plan/program.h"
#include "launcher/system/descendants.h"
#include "launcher/system/descriptors.h"
#include "launcher/system/own_library.h"
#include "launcher/system/process.h"
#include "net/dial.h"
#include "net/endpoint.h"
#include "net/port_range.h"
#include "rendezvous/messages.h"

namespace hvd::launcher {

// The agent waits a little longer than the limit, so that the ranks raise their errors before it
// kills them.
LauncherWatch::LauncherWatch(EventLoop& loop, Reached server, const order::Connect& connect,
                             Task on_loss, Task on_close)
    : silence_limit_(connect.silence_seconds),
      channel_(loop.context(), std::move(server), Secret(connect.secret), silence_limit_,
               kMaxRendezvousFrame,
               {.on_frame = [](std::string_view /*frame*/) {},
                .on_close =
                    [closed = std::move(on_close)](const std::string& /*reason*/) { closed(); }}),
      ping_timeout_(loop.context(), silence_limit_ + kHeartbeatPeriod,
                    [this, lose = std::move(on_loss)] {
                      if (is_broken()) lose();
                    }) {
  channel_.send(encode(AgentHello{connect.host, connect.silence_seconds}));
}

bool LauncherWatch::is_broken() const {
  return channel_.socket() < 0 || channel_.silence() >= silence_limit_;
}

namespace {

// A large process takes seconds to release its memory, and its exit is reported only after that.
constexpr std::chrono::seconds kLongestDeath{10};

std::optional<std::int64_t> count_kills() {
  constexpr std::string_view kLabel = "\noom_kill ";
  const std::string counters = read_file_or_nothing("/proc/vmstat");
  const std::size_t label = counters.find(kLabel);
  if (label == std::string::npos) return std::nullopt;
  const std::size_t start = label + kLabel.size();
  return parse_integer(counters.substr(start, counters.find('\n', start) - start));
}

}  // namespace

void OomWatch::look() {
  const auto kills = count_kills();
  if (kills_ && kills > kills_) last_kill_ = Clock::now();
  kills_ = kills;
}

bool OomWatch::has_just_killed() {
  look();
  return last_kill_ && Clock::now() < *last_kill_ + kLongestDeath;
}

namespace {

// For this long after a scheduler's signal, the same signal from the launcher counts as a
// duplicate.
constexpr std::chrono::seconds kSchedulerSignalMemory{3};
// A scheduler's signal may reach this host this much later than it has ended the launcher.
constexpr std::chrono::seconds kLateSignalWait{1};

}  // namespace

Agent::Agent(Descriptor orders, Descriptor reports, std::optional<Tls> tls)
    : rank_descriptor_limit_(raise_descriptor_limit()),
      orders_fd_(orders.get()),
      launcher_(loop_.context(), std::move(orders), std::move(reports), std::move(tls),
                kMaxAgentFrame,
                {.on_frame = [this](std::string_view frame) { on_frame(frame); },
                 .on_close = [this](const std::string& /*reason*/) { on_launcher_lost(); },
                 .on_drained =
                     [this] {
                       if (has_finished_ && !launcher_watch_) loop_.stop();
                     }}),
      signals_(loop_, signals_to_watch(), [this](int signal) { on_signal(signal); }),
      output_(loop_, [this](report::Output output) { send(std::move(output)); }) {}

std::vector<int> Agent::signals_to_watch() {
  std::vector<int> signals{SIGCHLD};
  for (std::size_t index = 0; index < kRelayedSignals.size(); ++index) {
    signals.insert(signals.end(), {kRelayedSignals[index], keeper_signal(index)});
  }
  return signals;
}

void Agent::run() {
  loop_.run();
  stop_serving_mpi();
  kill_and_reap_descendants();
}

void Agent::on_frame(std::string_view frame) {
  if (launcher_watch_) launcher_watch_->hear();
  try {
    const Order next = decode_order(frame);
    if (has_finished_ && !std::holds_alternative<order::Goodbye>(next)) return;
    std::visit([this](const auto& order) { obey(order); }, next);
  } catch (const std::exception& error) {
    // Close the pipes first: they may have used up the descriptors needed to list processes.
    output_.close_all();
    stop_serving_mpi();
    kill_and_reap_descendants();
    finish(error.what());
  }
}

void Agent::obey(const order::Connect& connect) {
  if (const auto range = PortRange::parse(connect.port_range)) range->adopt();
  if (connect.host == 0) spare_port_ = reserve_port();
  const auto report_ready = [&](const std::string& server, const std::string& own) {
    const std::uint16_t port = connect.host == 0 ? spare_port_.port() : 0;
    send(report::Ready{.address = server, .own_address = own, .spare_port = port});
  };
  // Skip the connection test on the launcher's own machine, since a first handshake takes
  // milliseconds.
  if (connect.is_same_machine && connect.addresses.size() == 1)
    return report_ready(connect.addresses.front(), connect.addresses.front());
  const WaitLimit wait_limit{Deadline::after(std::chrono::milliseconds(connect.limit_milliseconds)),
                             [this] { require_launcher(); }};
  try {
    Reached server =
        dial_encrypted(connect.addresses, connect.port, Secret(connect.secret), wait_limit);
    report_ready(server.endpoint.host(), Endpoint::of(server.connection.socket).host());
    if (!connect.is_same_machine) {
      launcher_watch_.emplace(
          loop_, std::move(server), connect, [this] { on_launcher_lost(); },
          [this] { on_server_closed(); });
    }
  } catch (const Error& error) {
    send(report::Ready{.error = error.what()});
  }
}

void Agent::obey(const order::Inspect& inspect) {
  send(inspect_program(on_this_host(inspect.program, own_environment_)));
  send(measure_network(inspect, [this] { require_launcher(); }));
  finish("");
}

void Agent::obey(const order::Start& start) {
  if ((std::exchange(has_started_, true) && !expects_more_) || start.program.command.empty()) {
    throw Error(ErrorKind::kProtocol, "the order to start makes no sense");
  }
  is_scheduled_ = start.is_scheduled;
  input_worker_ = start.input_worker;
  preemption_grace_ = std::chrono::seconds(start.preemption_seconds);
  expects_more_ = !start.new_workers.empty();
  oom_.look();
  Program program = on_this_host(start.program, own_environment_);
  isolate_from_outer_mpi(program.variables);
  announce_own_library(program.variables);
  enter_directory(program.directory);
  const int cores = usable_cores();
  const Machine machine = start.binding == Binding::kNone ? Machine() : read_topology();
  const std::vector<Cpus> shares = divide_machine(machine, start.binding, start.share_count);
  if (!start.mpi_world.hosts.empty()) {
    mpi_.emplace(loop_, start.mpi_world, start.host, MpiService::Machine{cores, start.share_count},
                 Environment(program.variables),
                 [this](const Report& report) { on_mpi_report(report); });
  }
  for (const Placement& place : start.host.ranks) {
    const auto new_worker =
        std::ranges::find(start.new_workers, place.local_rank, &order::NewWorker::local_rank);
    if (expects_more_ && new_worker == start.new_workers.end()) continue;
    Environment environment = rank_environment(program, start.host, place, cores);
    if (expects_more_) environment.set(variables::kWorker, std::to_string(new_worker->worker));
    add_torchrun_rank(environment, start.host, place);
    mpi_ ? mpi_->add_rank(place.rank, environment) : leave_mpi_alone(environment);
    for (const auto& [name, value] : program.assigned) environment.set(name, value);
    add_container_variables(environment, program);
    start_rank(program, expects_more_ ? new_worker->worker : place.rank, std::move(environment),
               shares.at(start.first_share + place.local_rank));
  }
  collect_children();  // If no rank could start, no SIGCHLD will come.
}

void Agent::obey(const order::Retire& /*order*/) {
  expects_more_ = false;
  group_kills_.clear();
  collect_children();
}

void Agent::obey(const order::Signal& order) {
  const auto found = running_.find(order.worker);
  if (found == running_.end()) return;
  const pid_t pid = found->second;
  if (!has_scheduler_signalled(order.worker, order.signal))
    ::kill(order.to_group ? -pid : pid, order.signal);
  if (order.to_group && order.signal != SIGSTOP && order.signal != SIGCONT) {
    dismissed_groups_.insert(pid);
    ::kill(-pid, SIGCONT);  // A stopped process handles no signal.
  }
}

void Agent::obey(const order::KillAll& /*order*/) {
  collect_children();
  if (has_started_ && running_.empty() && !list_descendants().empty())
    send(report::LeftoversKilled{});
  is_killing_ = true;
  expects_more_ = false;
  collect_children();
}

void Agent::obey(const order::Input& input) {
  if (input_) input_->feed(input.bytes);
}

void Agent::obey(const order::Credit& credit) { output_.grant(credit.stream, credit.bytes); }

void Agent::obey(const order::Ping& ping) {
  oom_.look();
  report::Pong pong{ping.serial};
  for (const auto& [worker, pid] : running_) {
    if (is_stopped(pid)) pong.stopped_workers.push_back(worker);
    if (is_scheduled_ && !pong.handles_sigterm)
      pong.handles_sigterm = handles_signal(pid, SIGTERM).value_or(false);
  }
  if (ping.seeks_debuggers) pong.held_workers = find_held_workers();
  send(pong);
}

// The process that has called init may be a descendant of the rank, as under a wrapper or gdb.
std::vector<int> Agent::find_held_workers() const {
  std::map<pid_t, int> worker_of;
  for (const auto& [worker, pid] : running_) worker_of.emplace(pid, worker);
  std::set<int> held;
  for (const ProcessEntry& process : list_descendants()) {
    if (const auto parent = worker_of.find(process.parent); parent != worker_of.end())
      worker_of.emplace(process.pid, parent->second);
    if (process.is_held_by_debugger && worker_of.contains(process.pid))
      held.insert(worker_of.at(process.pid));
  }
  return {held.begin(), held.end()};
}

void Agent::obey(const order::MpiRelease& release) {
  if (mpi_) mpi_->release(release);
}

void Agent::obey(const order::Goodbye& /*order*/) { loop_.stop(); }

void Agent::on_signal(int signal) {
  if (signal == SIGCHLD && has_started_) collect_children();
  if (has_lost_launcher_ && ::getppid() != keeper_) loop_.stop();
  for (std::size_t index = 0; index < kRelayedSignals.size(); ++index) {
    if (signal == keeper_signal(index)) on_keeper_signal(kRelayedSignals[index]);
    if (signal != kRelayedSignals[index] || !is_scheduled_) continue;
    SchedulerSignal& sweep = scheduler_signals_[signal] = {Clock::now()};
    for (const auto& [worker, pid] : running_) sweep.workers.insert(worker);
    has_signalled_orphans_ |= signal == SIGTERM || signal == SIGINT;
  }
}

void Agent::on_keeper_signal(int signal) {
  send(report::Signalled{signal});
  if (preemption_signal_ != 0 || (signal != SIGINT && signal != SIGTERM)) return;
  preemption_signal_ = signal;
  preempted_at_ = Clock::now();
  group_kills_.clear();
  if (has_lost_launcher_) return outlive_launcher();
  if (has_server_closed_) on_launcher_lost();
}

bool Agent::has_scheduler_signalled(int worker, int signal) {
  const auto found = scheduler_signals_.find(signal);
  return found != scheduler_signals_.end() && found->second.workers.erase(worker) > 0 &&
         Clock::now() < found->second.time + kSchedulerSignalMemory;
}

// The ranks die with the launcher, unless the scheduler is ending the job and will kill them
// itself. It may kill the launcher first, or a remote shell may die of its signal.
void Agent::on_launcher_lost() {
  if (!is_scheduled_ || has_finished_ || is_killing_) return loop_.stop();
  if (std::exchange(has_lost_launcher_, true)) return;
  output_.lift_limit();  // Nobody will grant credit, and a rank must not block in a write.
  if (preemption_signal_ != 0) return outlive_launcher();
  exit_timer_.set(Clock::now() + kLateSignalWait, [this] { loop_.stop(); });
}

// When Slurm kills srun, it leaves our standard input open.
void Agent::on_server_closed() {
  has_server_closed_ = true;
  if (preemption_signal_ != 0) on_launcher_lost();
}

void Agent::outlive_launcher() {
  // The scheduler's SIGKILL may reach only the keeper, which is its task.
  ::prctl(PR_SET_PDEATHSIG, SIGCHLD);
  if (::getppid() != keeper_) return loop_.stop();
  exit_timer_.set(preempted_at_ + preemption_grace_, [this] { loop_.stop(); });
  for (const auto& [worker, pid] : running_) {
    if (!dismissed_groups_.contains(pid))
      obey(order::Signal{worker, preemption_signal_, /*to_group=*/true});
  }
  obey(order::Retire{});
}

// The interrupt check for waits that block the loop. The launcher sends no orders during those, so
// a readable connection means that it has closed.
void Agent::require_launcher() const {
  pollfd orders{.fd = orders_fd_, .events = POLLIN};
  if (::poll(&orders, 1, 0) > 0) throw Error(ErrorKind::kInterrupted, "horovodrun has gone");
}

void Agent::start_rank(const Program& program, int worker, Environment environment, Cpus cpus) {
  const Descriptor input = open_input_for(worker);
  Pipe out = Pipe::open();
  Pipe err = Pipe::open();
  try {
    const pid_t pid =
        spawn({.program = program.command.front(),
               .arguments = program.command,
               .environment = std::move(environment),
               .standard_descriptors = {input.get(), out.writer.get(), err.writer.get()},
               .descriptor_limit = rank_descriptor_limit_,
               .dies_with_parent = true,
               .cpus = std::move(cpus)});
    running_.emplace(worker, pid);
    dismissed_groups_.erase(pid);  // An earlier worker may have had this id.
    output_.add({worker, Stream::kStdout}, std::move(out.reader));
    output_.add({worker, Stream::kStderr}, std::move(err.reader));
    send(report::Started{worker, pid});
  } catch (const StartError& error) {
    send(report::Exited{worker, error.exit_status()});
  }
}

Descriptor Agent::open_input_for(int worker) {
  if (worker != input_worker_) return open_null_device();
  Pipe pipe = Pipe::open();
  input_.emplace(loop_, std::move(pipe.writer), [this] { send(report::InputTaken{}); });
  return std::move(pipe.reader);
}

void Agent::collect_children() {
  if (has_finished_) return;
  const bool has_children =
      reap_children([this](pid_t pid, const ExitStatus& status) { on_exit(pid, status); });
  if (expects_more_) return;
  if (is_killing_ || running_.empty()) stop_serving_mpi();
  if (!has_children) {
    finish("");
  } else if (is_killing_) {
    kill_descendants();
  } else if (running_.empty() && may_be_signalled_) {
    orphan_timer_.set(Clock::now() + kLateSignalWait, [this] { terminate_orphans(); });
  } else if (running_.empty()) {
    terminate_orphans();
  }
}

void Agent::on_exit(pid_t pid, const ExitStatus& status) {
  const auto found = std::ranges::find(running_, pid, &decltype(running_)::value_type::second);
  if (found == running_.end()) return;  // An orphan that we adopted.
  const int worker = found->first;
  running_.erase(found);
  output_.drain(worker);
  report::Exited exited{worker, status};
  if (const auto code = abort_codes_.extract(worker)) {
    exited.status = {.code = code.mapped(), .has_aborted_mpi = true};
  } else if (status.shell_status() == 128 + SIGKILL) {
    // A wrapper script reports that its program was killed through this exit status.
    exited.status.is_out_of_memory = oom_.has_just_killed();
  }
  send(exited);
  may_be_signalled_ |= is_scheduled_ && (status.signal == SIGTERM || status.signal == SIGINT);
  if (expects_more_ && !status.is_success() && !dismissed_groups_.contains(pid))
    kill_children_of_failed_rank(pid);
}

// The elastic job goes on, and they hold memory that the rank's replacement needs. But the rank may
// have been a wrapper script that died of a scheduler's signal, which has yet to reach us.
void Agent::kill_children_of_failed_rank(pid_t group) {
  const auto kill = [group] { ::kill(-group, SIGKILL); };
  if (!is_scheduled_) return kill();
  if (preemption_signal_ != 0) return;
  group_kills_.try_emplace(group, loop_).first->second.set(Clock::now() + kLateSignalWait, kill);
}

// Processes that the ranks left behind get a SIGTERM too. One may be the real program, still saving
// its state after its wrapper script died.
void Agent::terminate_orphans() {
  if (std::exchange(has_signalled_orphans_, true)) return;
  for (const ProcessEntry& orphan : list_descendants()) {
    if (dismissed_groups_.contains(orphan.group)) continue;
    ::kill(orphan.pid, SIGTERM);
    ::kill(orphan.pid, SIGCONT);
  }
}

// After MPI_Abort the library waits to be killed. Kill the whole group, so that no wrapper script
// goes on.
void Agent::on_mpi_report(const Report& report) {
  const auto* aborted = std::get_if<report::MpiAborted>(&report);
  if (aborted == nullptr) return send(report);
  if (const auto found = running_.find(aborted->worker); found != running_.end()) {
    abort_codes_.emplace(aborted->worker, aborted->code);
    ::kill(-found->second, SIGKILL);
  }
}

// Kill the ranks first, or their MPI library would report the closed service as an error.
void Agent::stop_serving_mpi() {
  if (!mpi_) return;
  for (const auto& [worker, pid] : running_) ::kill(-pid, SIGKILL);
  mpi_.reset();
}

void Agent::finish(std::string error) {
  output_.close_all();
  send(report::Finished{std::move(error)});
  has_finished_ = true;
  if (has_lost_launcher_ || (launcher_.queued_bytes() == 0 && !launcher_watch_)) loop_.stop();
}

void Agent::send(const Report& report) {
  if (!has_finished_ && !has_lost_launcher_) launcher_.send(encode(report));
}

}  // namespace hvd::launcher
