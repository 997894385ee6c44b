#include "launcher/job/watchdog.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

namespace hvd::launcher {
namespace {

// After an outage, a host's ranks are back within this time.
constexpr std::chrono::seconds kResumeTime{2};

}  // namespace

Watchdog::Watchdog(EventLoop& loop, std::chrono::seconds limit, const WorkerTable& worker_table,
                   AgentConnections& agents, Server& server, Handlers handlers)
    : limit_(limit),
      worker_table_(&worker_table),
      connections_(&agents),
      server_(&server),
      handlers_(std::move(handlers)),
      timer_(loop),
      wait_timer_(loop) {
  timer_.set(Clock::now() + kHeartbeatPeriod, [this] { beat(); });
}

void Watchdog::hear(int host, const report::Pong& pong) {
  agents_.hear(host);
  for (const int worker : worker_table_->running_on(host)) {
    if (std::ranges::count(pong.stopped_workers, worker) > 0) {
      stopped_for_.try_emplace(worker);
    } else {
      stopped_for_.erase(worker);
    }
    // A tracer such as strace stops a process too, but it still answers.
    if (std::ranges::count(pong.held_workers, worker) > 0 && server_->is_silent(worker)) {
      server_->excuse(worker);
      if (ever_held_.insert(worker).second) handlers_.on_rank_held(worker);
    }
  }
  const auto awaited = awaited_serials_.find(host);
  if (awaited == awaited_serials_.end() || pong.serial < awaited->second) return;
  awaited_serials_.erase(awaited);
  if (awaited_serials_.empty()) end_wait();
}

void Watchdog::explain(const server_event::Silent& silent) {
  if (!worker_table_->is_running(silent.worker)) return;
  const int host = (*worker_table_)[silent.worker].host;
  if (finds_lost(host)) return;
  // The outage has ended just in time for the agent, but too late for this rank.
  if (!is_stopped(silent.worker) && Clock::now() < long_outage_ends_[host] + kResumeTime) {
    return lose(host, /*blames_link=*/true);
  }
  const std::string_view why = is_stopped(silent.worker) ? "it has been stopped by a signal"
                                                         : "it is frozen, though its host answers";
  handlers_.on_rank_frozen(silent.worker,
                           fmt::format("has not answered for {} s: {}", silent.seconds, why));
}

bool Watchdog::finds_lost(int host) {
  note_end_of_outage(host);
  if (!agents_.is_overdue(host)) return false;
  lose(host);
  return true;
}

void Watchdog::after_orders(Clock::duration limit, Task task) {
  after_orders_ = std::move(task);
  for (const int host : connections_->connected_hosts()) {
    ping(host);
    awaited_serials_[host] = last_serial_;
  }
  wait_timer_.set(Clock::now() + (awaited_serials_.empty() ? Clock::duration{} : limit),
                  [this] { end_wait(); });
}

void Watchdog::end_wait() {
  awaited_serials_.clear();
  wait_timer_.cancel();
  std::exchange(after_orders_, nullptr)();
}

void Watchdog::beat() {
  timer_.set(Clock::now() + kHeartbeatPeriod, [this] { beat(); });
  const Clock::duration lap = clock_.lap().awake;
  const std::vector<int> connected = connections_->connected_hosts();
  const std::set<int> before = std::exchange(watched_, {connected.begin(), connected.end()});
  for (const int host : before) {
    if (!watched_.contains(host)) agents_.forget(host);
  }
  for (const int host : watched_) {
    if (!before.contains(host)) agents_.watch(host, limit_);
    note_end_of_outage(host);
  }

  // A scheduler may suspend all agents and ranks but not the launcher. Then only the hosts' kernels
  // answer.
  const bool is_witnessed = agents_.has_answers() || server_->hears_ranks();
  for (const auto host : agents_.advance(is_witnessed ? lap : Clock::duration{})) {
    ping(static_cast<int>(host));
  }
  for (const auto host : agents_.expired()) lose(static_cast<int>(host));
  for (const int host : connected) {
    if (is_witnessed ? has_stopped_calling(host) : server_->silence_of_host(host) >= limit_)
      lose(host);
  }
  watch_stopped_ranks(lap);
}

// An agent's own connection resumes as soon as an outage ends. Its remote shell's cannot, so the
// answer to our ping may stay in TCP's backoff for as long again.
void Watchdog::note_end_of_outage(int host) {
  const auto contact = server_->contact_with_agent(host);
  if (!contact || std::exchange(outage_ends_[host], contact->last_resumed) == contact->last_resumed)
    return;
  if (agents_.is_overdue(host)) long_outage_ends_[host] = contact->last_resumed;
  agents_.excuse(host);
}

// While its answer is excused, an agent shows on its own connection that it is alive.
bool Watchdog::has_stopped_calling(int host) const {
  if (agents_.silence_of(host) < limit_) return false;
  const auto contact = server_->contact_with_agent(host);
  return !contact || Clock::now() - contact->last_heard >= limit_;
}

void Watchdog::ping(int host) {
  const bool has_silent_rank = std::ranges::any_of(
      worker_table_->running_on(host), [this](int worker) { return server_->is_silent(worker); });
  connections_->send(host, order::Ping{++last_serial_, /*seeks_debuggers=*/has_silent_rank});
}

// A rank sends no heartbeats before init or after shutdown, so only its agent can see that it is
// stopped.
void Watchdog::watch_stopped_ranks(Clock::duration elapsed) {
  std::erase_if(stopped_for_,
                [this](const auto& each) { return !worker_table_->is_running(each.first); });
  std::vector<int> frozen;
  for (auto& [worker, time] : stopped_for_) {
    const bool is_awaited =
        server_->hears_ranks() && !server_->is_connected(worker) && server_->awaits(worker);
    if (!is_awaited) continue;
    time += elapsed;
    if (time >= limit_) frozen.push_back(worker);
  }
  for (const int worker : frozen) {
    explain({worker, static_cast<int>(limit_.count())});
    stopped_for_.erase(worker);
  }
}

void Watchdog::lose(int host, bool blames_link) {
  agents_.forget(host);
  if (!worker_table_->live_hosts().contains(host)) return;
  const bool is_unreachable = blames_link || server_->silence_of_host(host) > Clock::duration{};
  connections_->give_up(host);
  const std::string silence = fmt::format("has not answered for {} s", limit_.count());
  handlers_.on_host_lost(
      {host,
       is_unreachable
           ? silence + ": the host is down, or the link to it is cut"
           : fmt::format("it {}: it is stopped or frozen, or its remote shell is", silence),
       is_unreachable});
}

}  // namespace hvd::launcher
