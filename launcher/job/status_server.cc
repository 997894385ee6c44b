#include "launcher/job/status_server.h"

#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <utility>

#include "net/interfaces.h"
#include "net/peer_identity.h"

namespace hvd::launcher {
namespace {

constexpr std::chrono::seconds kStackWait{3};
// The pause bounds the time that a flood of connections can take from the job.
constexpr std::chrono::milliseconds kAcceptPause{2};
// Longer than a busy host delays a heartbeat.
constexpr std::chrono::seconds kShownSilence{2};
constexpr std::size_t kMaxMissingRanks = 64;
constexpr std::size_t kTokenLength = 16;

std::uint64_t milliseconds(Clock::duration time) {
  return std::chrono::duration_cast<std::chrono::milliseconds>(time).count();
}

const char* name_of(WorkerState::Stage stage) {
  constexpr std::array kNames{"init", "working", "waiting", "shut down"};
  return kNames.at(static_cast<std::size_t>(stage));
}

// The ids by which a scheduler's own commands know the job, or else our process id.
std::vector<std::string> ids_in(const Environment& environment) {
  const auto array = environment.text("SLURM_ARRAY_JOB_ID");
  const auto task = environment.text("SLURM_ARRAY_TASK_ID");
  std::vector<std::string> ids;
  if (array && task) ids = {*array + '_' + *task, *array};
  for (const char* name : {"SLURM_JOB_ID", "SLURM_JOBID", "PBS_JOBID", "LSB_JOBID"}) {
    if (const auto id = environment.text(name)) ids.push_back(*id);
  }
  // PBS adds its server's name, which qstat abbreviates.
  if (const auto id = environment.text("PBS_JOBID")) ids.push_back(id->substr(0, id->find('.')));
  if (const auto id = environment.text("JOB_ID"); id && environment.text("SGE_JOB_SPOOL_DIR")) {
    ids.push_back(*id);
  }
  if (ids.empty()) ids.push_back(std::to_string(::getpid()));
  return ids;
}

}  // namespace

StatusService::StatusService(EventLoop& loop, const LaunchPlan& plan,
                             const WorkerTable& worker_table, Server& server,
                             std::function<bool(int worker)> is_stopped)
    : loop_(&loop),
      identity_{random_text(kTokenLength), ids_in(plan.inherited), own_host_name(), ::getpid()},
      command_(plan.options.command),
      worker_table_(&worker_table),
      server_(&server),
      is_stopped_(std::move(is_stopped)),
      listener_(
          loop.context(), status_socket_of(identity_.token).listen(),
          [this](Descriptor socket) {
            if (own_process_at(socket)) serve(std::move(socket));
          },
          [](const Error& /*error*/) {}, kAcceptPause) {
  listen_for_other_hosts(plan);
}

// A job on a workstation opens no port to the network, unless the user has named a registry.
void StatusService::listen_for_other_hosts(const LaunchPlan& plan) {
  const Environment environment = user_environment(plan.options, plan.inherited);
  const auto registry = Registry::find(environment);
  const bool is_in_cluster = !plan.is_on_one_machine() ||
                             plan.options.scheduler != Scheduler::kNone ||
                             identity_.ids.front() != std::to_string(identity_.pid);
  if (!registry || !(is_in_cluster || environment.text(kRegistryVariable))) return;

  const Log log = plan.options.verbose ? Log(LogLevel::kInfo) : plan.log;
  const auto on_error = [log](const Error& error) {
    log.write(LogLevel::kInfo, fmt::format("--status will find this job only on {}: {}",
                                           own_host_name(), error.what()));
  };
  try {
    Descriptor socket = Endpoint::any().listen();
    // This secret is not the job's, so whoever reads the entry can do no more than ask.
    RegistryEntry entry{identity_, own_network_namespace(), list_addresses(),
                        Endpoint::of(socket).port(), Secret::generate().text()};
    remote_listener_.emplace(loop_->context(), std::move(socket), Secret(entry.secret), plan.log,
                             EncryptedConnectionHandler([this](EncryptedSocket connection) {
                               serve(std::move(connection));
                             }));
    publisher_.emplace(*registry, std::move(entry), on_error);
  } catch (const Error& error) {
    on_error(error);
  }
}

template <typename Socket>
void StatusService::serve(Socket socket) {
  const auto client = clients_.emplace(clients_.end(), *loop_);
  client->channel = std::make_unique<Channel>(
      loop_->context(), std::move(socket), kAskForStacks.size(),
      Channel::Handlers{
          .on_frame = [this, client](std::string_view request) { on_request(*client, request); },
          .on_close = [this, client](const std::string& /*reason*/) { clients_.erase(client); }});
}

void StatusService::on_request(Client& client, std::string_view request) {
  for (const int worker : worker_table_->running()) {
    if (request != kAskForStacks || is_stopped_(worker)) continue;
    if (server_->ask_for_stacks(worker)) client.awaited_workers.insert(worker);
  }
  if (client.awaited_workers.empty()) return answer(client);
  client.timer.set(Clock::now() + kStackWait, [this, &client] { answer(client); });
}

void StatusService::note_stacks(const server_event::StacksReceived& stacks) {
  for (Client& client : clients_) {
    if (client.awaited_workers.erase(stacks.worker) == 0) continue;
    client.stacks[stacks.worker] = stacks.text;
    if (client.awaited_workers.empty()) answer(client);
  }
}

void StatusService::answer(Client& client) const {
  client.timer.cancel();
  client.awaited_workers.clear();
  const WorkerStates worker_states = server_->worker_states();
  JobStatus status{.identity = identity_,
                   .command = command_,
                   .milliseconds = milliseconds(Clock::now() - start_),
                   .deadlock = worker_states.deadlock};
  for (int worker = 0; worker < worker_table_->worker_count(); ++worker) {
    // Skip an elastic job's former workers, whose ranks now belong to others.
    if (!worker_table_->is_running(worker) && server_->is_elastic()) continue;
    status.ranks.push_back(describe(worker, worker_states));
    status.ranks.back().stacks = std::move(client.stacks[worker]);
  }
  std::ranges::stable_sort(status.ranks, {}, &RankStatus::rank);
  client.channel->send(encode(status));
}

RankStatus StatusService::describe(int worker, const WorkerStates& worker_states) const {
  const auto pid = pids_.find(worker);
  RankStatus rank{.rank = (*worker_table_)[worker].rank,
                  .tag = (*worker_table_)[worker].first_rank,
                  .host = worker_table_->host_name_of(worker),
                  .pid = pid == pids_.end() ? 0 : pid->second,
                  .state = "starting"};
  if (const auto found = worker_states.workers.find(worker); found != worker_states.workers.end()) {
    const WorkerState& seen = found->second;
    rank.state = seen.silence >= kShownSilence ? "silent" : name_of(seen.stage);
    rank.finished_count = seen.finished_count;
    rank.last_finished = seen.last_finished;
    rank.pending_count = seen.pending_count;
    rank.recent = seen.recent;
    rank.awaited_milliseconds = milliseconds(seen.awaited);
    for (const OpenOperation& open : seen.open) {
      WaitStatus& wait = rank.waits.emplace_back(WaitStatus{
          open.wait.describe(), milliseconds(open.age), {}, static_cast<int>(open.missing.size())});
      std::copy_n(open.missing.begin(), std::min(open.missing.size(), kMaxMissingRanks),
                  std::back_inserter(wait.missing_ranks));
    }
  }
  if (is_stopped_(worker)) rank.state = "stopped";
  if (!worker_table_->is_running(worker)) rank.state = "exited";
  return rank;
}

}  // namespace hvd::launcher
