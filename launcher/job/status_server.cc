#include "launcher/job/status_server.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <utility>

#include "net/peer_identity.h"

namespace hvd::launcher {
namespace {

constexpr std::chrono::seconds kStackWait{3};
// The pause bounds the time that a flood of connections can take from the job.
constexpr std::chrono::milliseconds kAcceptPause{2};
// Longer than a busy host delays a heartbeat.
constexpr std::chrono::seconds kShownSilence{2};
constexpr std::size_t kMaxMissingRanks = 64;

std::uint64_t milliseconds(Clock::duration time) {
  return std::chrono::duration_cast<std::chrono::milliseconds>(time).count();
}

const char* name_of(WorkerState::Stage stage) {
  constexpr std::array kNames{"init", "working", "waiting", "shut down"};
  return kNames.at(static_cast<std::size_t>(stage));
}

}  // namespace

StatusService::StatusService(EventLoop& loop, std::vector<std::string> command,
                             const WorkerTable& worker_table, Server& server,
                             std::function<bool(int worker)> is_stopped)
    : loop_(&loop),
      command_(std::move(command)),
      worker_table_(&worker_table),
      server_(&server),
      is_stopped_(std::move(is_stopped)),
      listener_(
          loop.context(), listen_for_status_requests(),
          [this](Descriptor socket) { accept(std::move(socket)); }, [](const Error& /*error*/) {},
          kAcceptPause) {}

void StatusService::accept(Descriptor socket) {
  if (!own_process_at(socket)) return;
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
  JobStatus status{.pid = ::getpid(),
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
