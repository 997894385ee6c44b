#include "rendezvous/server.h"

#include <fmt/core.h>

#include <asio/io_context.hpp>
#include <asio/post.hpp>
#include <asio/steady_timer.hpp>
#include <deque>
#include <mutex>
#include <set>
#include <unordered_map>
#include <utility>

#include "common/deadline.h"
#include "net/link_health.h"
#include "net/resumable_channel.h"
#include "rendezvous/health/ping.h"
#include "rendezvous/rendezvous_set.h"
#include "rendezvous/timeline_collector.h"

namespace hvd {
namespace {

// A dying process closes its sockets a moment before its agent can learn its exit status.
constexpr std::chrono::milliseconds kExitStatusGrace{500};

// Posts tasks to the server's loop from other threads, which may outlive that loop.
class Inbox {
 public:
  explicit Inbox(asio::io_context& loop) : loop_(&loop) {}

  void post(std::function<void()> task) {
    const std::scoped_lock lock(mutex_);
    if (loop_ != nullptr) asio::post(*loop_, std::move(task));
  }
  void close() {
    const std::scoped_lock lock(mutex_);
    loop_ = nullptr;
  }
  // Only for the loop's own thread, which is the one that closes.
  bool is_open() const { return loop_ != nullptr; }

 private:
  std::mutex mutex_;
  asio::io_context* loop_;
};

}  // namespace

class Server::State : public std::enable_shared_from_this<State> {
 public:
  State(asio::io_context& loop, Descriptor listener, const Secret& secret,
        std::optional<int> job_size, const Log& log, EventHandler on_event,
        std::shared_ptr<TimelineWriter> timeline)
      : loop_(&loop),
        log_(log),
        on_event_(std::move(on_event)),
        port_(Endpoint::of(listener).port()),
        rendezvous_(job_size,
                    {[this](ConnectionId to, const ServerMessage& message) { send(to, message); },
                     [this](ServerEvent event) { report(std::move(event)); }}),
        inbox_(std::make_shared<Inbox>(loop)),
        timeline_(
            timeline ? std::move(timeline) : std::make_shared<TimelineWriter>(log),
            [this](ConnectionId to, const ServerMessage& message) { send(to, message); },
            [inbox = inbox_](std::function<void()> task) {
              inbox->post([inbox, run = std::move(task)] {
                if (inbox->is_open()) run();
              });
            }),
        exit_status_timer_(loop),
        heartbeat_timer_(loop),
        listener_(loop, std::move(listener), secret, log, kMaxRendezvousFrame,
                  [this](ResumableChannel member) { admit(std::move(member)); }) {}
  State(const State&) = delete;
  State& operator=(const State&) = delete;
  ~State() { inbox_->close(); }

  std::uint16_t port() const { return port_; }
  RendezvousSet& rendezvous() { return rendezvous_; }
  const PingTracker& pings() const { return pings_; }

  void send(ConnectionId to, const ServerMessage& message) {
    connections_.at(to).channel.send(encode(message));
  }

  bool has_had_ranks() const { return has_had_ranks_; }

  void excuse(ConnectionId id) {
    pings_.excuse(id);
    stalls_resume_at_ = Clock::now() + 3 * kHeartbeatPeriod;
  }

  Clock::duration silence_of_host(int host) const {
    const auto agent = agent_connections_.find(host);
    if (agent == agent_connections_.end()) return {};
    const auto open = connections_.find(agent->second);
    if (open == connections_.end()) return Clock::duration::max();
    // If the link is cut in one direction, the agent's FIN can arrive at any moment and reset the
    // kernel's measure of silence. So read the silence first, and then check for the close.
    const ResumableChannel& channel = open->second.channel;
    const Clock::duration silence = channel.silence();
    return is_closed_by_peer(channel.socket()) ? Clock::duration::max() : silence;
  }

  std::optional<AgentContact> contact_with_agent(int host) const {
    const auto agent = agent_connections_.find(host);
    if (agent == agent_connections_.end() || !connections_.contains(agent->second))
      return std::nullopt;
    const ResumableChannel& channel = connections_.at(agent->second).channel;
    return AgentContact{channel.last_heard(), channel.last_resumed()};
  }

 private:
  struct Connection {
    ResumableChannel channel;
    std::chrono::seconds silence_limit{};
  };

  void admit(ResumableChannel member) {
    const ConnectionId id = next_id_++;
    member.set_handlers(
        {.on_frame = [this, id](auto frame) { receive(id, decode_rank_message(frame)); },
         .on_close = [this, id](const std::string& reason) { on_close(id, reason); }});
    connections_.emplace(id, Connection{std::move(member)});
  }

  void receive(ConnectionId from, const RankMessage& message) {
    if (const auto* hello = std::get_if<AgentHello>(&message)) {
      Connection& connection = connections_.at(from);
      connection.silence_limit = std::chrono::seconds(hello->silence_seconds);
      connection.channel.watch_while_idle(connection.silence_limit);
      agent_connections_[hello->host] = from;
    } else if (const auto* stacks = std::get_if<Stacks>(&message)) {
      if (const auto worker = rendezvous_.worker_at(from)) {
        report(server_event::StacksReceived{*worker, stacks->text});
        rendezvous_.receive(from, message);
      }
    } else if (const auto* control = std::get_if<ControlTimeline>(&message)) {
      timeline_.receive(from, *control);
    } else if (const auto* events = std::get_if<TimelineEvents>(&message)) {
      timeline_.receive(from, *events);
    } else if (const auto* probe = std::get_if<ReadClock>(&message)) {
      send(from, ClockReading{probe->sent, to_timestamp(Clock::now())});
    } else if (const auto* warning = std::get_if<Warning>(&message)) {
      report(*warning);
    } else {
      note_health(from, message);
      rendezvous_.receive(from, message);
    }
    deliver_events();
  }

  void note_health(ConnectionId from, const RankMessage& message) {
    if (const auto* join = std::get_if<Join>(&message)) {
      const std::chrono::seconds limit(join->limits.silence_seconds);
      connections_.at(from).silence_limit = limit;
      pings_.watch(from, limit);
      timeline_.note_join(from, *join);
      has_had_ranks_ = true;
      start_beating();
    } else if (std::holds_alternative<Heartbeat>(message)) {
      pings_.hear(from);
    } else if (std::holds_alternative<Leave>(message)) {
      pings_.forget(from);
      timeline_.note_gone(from);
    } else if (const auto* link = std::get_if<ReportBrokenLink>(&message)) {
      const auto peer = rendezvous_.connection_of_peer(from, link->peer);
      if (peer && peer != from && pings_.is_overdue(*peer)) give_up(*peer);
    }
  }

  void on_close(ConnectionId id, const std::string& reason) {
    log_.write(LogLevel::kTrace, "a rendezvous connection ended: " + reason);
    // If the link is cut in one direction, the other end may time out first.
    pings_.is_overdue(id) ? give_up(id) : forget(id);
    deliver_events();
  }

  void forget(ConnectionId id) {
    timeline_.note_gone(id);
    connections_.erase(id);
    pings_.forget(id);
    if (!rendezvous_.connection_lost(id)) return;
    exit_status_timer_.expires_after(kExitStatusGrace);
    exit_status_timer_.async_wait(guarded([this] {
      // Resetting a timer does not cancel a handler that is already queued.
      if (exit_status_timer_.expiry() <= Clock::now()) rendezvous_.blame_vanished();
    }));
  }

  void give_up(ConnectionId id) {
    const auto seconds = static_cast<int>(connections_.at(id).silence_limit.count());
    if (const auto worker = rendezvous_.worker_at(id))
      report(server_event::Silent{*worker, seconds});
    deliver_events();
    rendezvous_.connection_silent(
        id, fmt::format("has not answered for {} s: it is stopped or frozen, or its host is down "
                        "or cut off",
                        seconds));
    forget(id);
  }

  void start_beating() {
    if (std::exchange(is_beating_, true)) return;
    clock_.lap();
    await_beat();
  }

  void await_beat() {
    heartbeat_timer_.expires_after(kHeartbeatPeriod);
    heartbeat_timer_.async_wait(guarded([this] { beat(); }));
  }

  void beat() {
    is_beating_ = !pings_.empty();
    if (!is_beating_) return;
    await_beat();
    const Clock::duration lap = clock_.lap().awake;
    const Clock::duration elapsed = pings_.has_answers() ? lap : Clock::duration{};
    for (const ConnectionId id : pings_.advance(elapsed)) send(id, Ping{});
    for (const ConnectionId id : pings_.expired()) give_up(id);
    rendezvous_.advance(Clock::now() < stalls_resume_at_ ? Clock::duration{} : elapsed);
    timeline_.advance(elapsed);
  }

  // Events are queued, so that the handler never runs inside a call from the server's owner.
  void report(ServerEvent event) {
    if (const auto* formed = std::get_if<server_event::Formed>(&event)) {
      timeline_.note_generation(static_cast<int>(formed->workers.size()));
    }
    const auto* notice = std::get_if<server_event::Notice>(&event);
    if (notice != nullptr && !notice->topic.empty() && !topics_.insert(notice->topic).second)
      return;
    if (!on_event_) return;
    if (events_.empty()) asio::post(*loop_, [task = guarded([] {})] { task({}); });
    events_.push_back(std::move(event));
  }

  void deliver_events() {
    while (!events_.empty()) {
      const ServerEvent next = std::move(events_.front());
      events_.pop_front();
      on_event_(next);
    }
  }

  std::function<void(asio::error_code)> guarded(std::function<void()> task) {
    return [weak = weak_from_this(), run = std::move(task)](asio::error_code cancelled) {
      const auto self = weak.lock();
      if (!self || cancelled) return;
      run();
      self->deliver_events();
    };
  }

  asio::io_context* loop_;
  Log log_;
  EventHandler on_event_;
  std::deque<ServerEvent> events_;
  std::uint16_t port_;
  std::unordered_map<ConnectionId, Connection> connections_;
  std::unordered_map<int, ConnectionId> agent_connections_;  // By host.
  ConnectionId next_id_ = 0;
  RendezvousSet rendezvous_;
  std::set<std::string> topics_;  // Of the notices so far.
  std::shared_ptr<Inbox> inbox_;
  TimelineCollector timeline_;
  PingTracker pings_;
  AwakeClock clock_;
  Clock::time_point stalls_resume_at_;
  bool is_beating_ = false;
  bool has_had_ranks_ = false;
  asio::steady_timer exit_status_timer_;
  asio::steady_timer heartbeat_timer_;
  ResumableListener listener_;
};

Server::Server(asio::io_context& loop, const Endpoint& endpoint, const Secret& secret,
               std::optional<int> job_size, const Log& log, EventHandler on_event,
               std::shared_ptr<TimelineWriter> timeline)
    : state_(std::make_shared<State>(loop, endpoint.listen(), secret, job_size, log,
                                     std::move(on_event), std::move(timeline))) {}

Server::~Server() = default;

std::uint16_t Server::port() const { return state_->port(); }

bool Server::is_elastic() const { return state_->rendezvous().is_elastic(); }

void Server::rank_exited(int worker, const std::string& host, const std::string& how) {
  state_->rendezvous().rank_exited(worker, host, how);
}

void Server::form(const std::vector<int>& workers) { state_->rendezvous().form(workers); }

void Server::dismiss(int worker, const std::string& reason) {
  state_->rendezvous().dismiss(worker, reason);
}

void Server::announce(const HostsChanged& change) { state_->rendezvous().broadcast(change); }

bool Server::has_members() const { return state_->rendezvous().has_members(); }

bool Server::is_connected(int worker) const {
  return state_->rendezvous().connection_of(worker).has_value();
}

bool Server::awaits(int worker) const { return state_->rendezvous().awaits(worker); }

bool Server::hears_ranks() const { return state_->pings().has_answers(); }

bool Server::is_silent(int worker) const {
  const auto connection = state_->rendezvous().connection_of(worker);
  return connection && state_->pings().silence_of(*connection) > Clock::duration{};
}

void Server::excuse(int worker) {
  if (const auto connection = state_->rendezvous().connection_of(worker))
    state_->excuse(*connection);
}

bool Server::has_had_ranks() const { return state_->has_had_ranks(); }

Clock::duration Server::silence_of_host(int host) const { return state_->silence_of_host(host); }

std::optional<Server::AgentContact> Server::contact_with_agent(int host) const {
  return state_->contact_with_agent(host);
}

std::optional<int> Server::first_to_leave(int worker) const {
  return state_->rendezvous().first_to_leave(worker);
}

WorkerStates Server::worker_states() const {
  WorkerStates worker_states = state_->rendezvous().worker_states();
  for (auto& [worker, entry] : worker_states.workers) {
    const auto connection = state_->rendezvous().connection_of(worker);
    if (connection) entry.silence = state_->pings().silence_of(*connection);
  }
  return worker_states;
}

bool Server::ask_for_stacks(int worker) {
  const auto connection = state_->rendezvous().connection_of(worker);
  if (connection) state_->send(*connection, AskStacks{});
  return connection.has_value();
}

}  // namespace hvd
