#include "rendezvous/server.h"

#include <fmt/core.h>

#include <asio/io_context.hpp>
#include <asio/post.hpp>
#include <asio/steady_timer.hpp>
#include <deque>
#include <unordered_map>
#include <utility>

#include "common/awake_clock.h"
#include "rendezvous/channel.h"
#include "rendezvous/gate.h"
#include "rendezvous/health/link_health.h"
#include "rendezvous/health/silences.h"
#include "rendezvous/rosters.h"

namespace hvd {
namespace {

// A dying process closes its sockets a moment before its agent can learn its exit status.
constexpr std::chrono::milliseconds kExitStatusGrace{500};

}  // namespace

class Server::State : public std::enable_shared_from_this<State> {
 public:
  State(asio::io_context& loop, Descriptor listener, const Secret& secret,
        std::optional<int> job_size, const Log& log, NewsHandler on_news)
      : loop_(&loop),
        log_(log),
        on_news_(std::move(on_news)),
        port_(Endpoint::of(listener).port()),
        rosters_(job_size,
                 {[this](ConnectionId to, const ServerMessage& message) { send(to, message); },
                  [this](News news) { tell(std::move(news)); }}),
        exit_status_timer_(loop),
        heartbeat_timer_(loop),
        gate_(loop, std::move(listener), secret, log,
              [this](Descriptor socket) { admit(std::move(socket)); }) {}

  std::uint16_t port() const { return port_; }
  Rosters& rosters() { return rosters_; }
  const Silences& silences() const { return silences_; }

  void send(ConnectionId to, const ServerMessage& message) {
    connections_.at(to).channel->send(encode(message));
  }

  bool has_had_ranks() const { return has_had_ranks_; }

  Clock::duration silence_of_host(int host) const {
    const auto lifeline = lifelines_.find(host);
    if (lifeline == lifelines_.end()) return {};
    const auto open = connections_.find(lifeline->second);
    if (open == connections_.end()) return Clock::duration::max();
    // If the link is cut in one direction, the agent's FIN can arrive at any moment and reset the
    // kernel's measure of silence. So read the silence first, and then check for the close.
    const Clock::duration silence = unanswered_for(open->second.socket);
    return is_closed_by_peer(open->second.socket) ? Clock::duration::max() : silence;
  }

 private:
  struct Connection {
    int socket = -1;  // Owned by the channel.
    std::unique_ptr<Channel> channel;
    std::chrono::seconds silence_limit{};
  };

  void admit(Descriptor socket) {
    const ConnectionId id = next_id_++;
    Connection& connection = connections_[id] = {.socket = socket.get()};
    connection.channel = std::make_unique<Channel>(
        *loop_, std::move(socket), kMaxRendezvousFrame,
        Channel::Handlers{
            .on_frame = [this, id](auto frame) { receive(id, decode_rank_message(frame)); },
            .on_close = [this, id](const std::string& reason) { on_close(id, reason); }});
  }

  void receive(ConnectionId from, const RankMessage& message) {
    if (const auto* attend = std::get_if<Attend>(&message)) {
      Connection& connection = connections_.at(from);
      connection.silence_limit = std::chrono::seconds(attend->silence_seconds);
      keep_probing(connection.socket, connection.silence_limit);
      lifelines_[attend->host] = from;
    } else if (const auto* stacks = std::get_if<Stacks>(&message)) {
      if (const auto worker = rosters_.worker_at(from))
        tell(news::StacksCame{*worker, stacks->text});
    } else if (const auto* warning = std::get_if<Warning>(&message)) {
      tell(*warning);
    } else {
      note_health(from, message);
      rosters_.receive(from, message);
    }
    deliver_news();
  }

  void note_health(ConnectionId from, const RankMessage& message) {
    if (const auto* join = std::get_if<Join>(&message)) {
      const std::chrono::seconds limit(join->limits.silence_seconds);
      connections_.at(from).silence_limit = limit;
      silences_.watch(from, limit);
      has_had_ranks_ = true;
      start_beating();
    } else if (std::holds_alternative<Heartbeat>(message)) {
      silences_.hear(from);
    } else if (std::holds_alternative<Leave>(message)) {
      silences_.forget(from);
    } else if (const auto* link = std::get_if<ReportBrokenLink>(&message)) {
      const auto peer = rosters_.connection_of_peer(from, link->peer);
      if (peer && peer != from && silences_.is_overdue(*peer)) give_up(*peer);
    }
  }

  void on_close(ConnectionId id, const std::string& reason) {
    log_.write(LogLevel::kTrace, "a rendezvous connection ended: " + reason);
    // If the link is cut in one direction, the other end may time out first.
    silences_.is_overdue(id) ? give_up(id) : forget(id);
    deliver_news();
  }

  void forget(ConnectionId id) {
    connections_.erase(id);
    silences_.forget(id);
    if (!rosters_.connection_lost(id)) return;
    exit_status_timer_.expires_after(kExitStatusGrace);
    exit_status_timer_.async_wait(guarded([this] {
      // Resetting a timer does not cancel a handler that is already queued.
      if (exit_status_timer_.expiry() <= Clock::now()) rosters_.blame_vanished();
    }));
  }

  void give_up(ConnectionId id) {
    const auto seconds = static_cast<int>(connections_.at(id).silence_limit.count());
    if (const auto worker = rosters_.worker_at(id)) tell(news::Silent{*worker, seconds});
    deliver_news();
    rosters_.connection_silent(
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
    is_beating_ = !silences_.empty();
    if (!is_beating_) return;
    await_beat();
    const Clock::duration lap = clock_.lap().awake;
    const Clock::duration elapsed = silences_.has_answers() ? lap : Clock::duration{};
    for (const ConnectionId id : silences_.advance(elapsed)) send(id, Ping{});
    for (const ConnectionId id : silences_.expired()) give_up(id);
    rosters_.advance(elapsed);
  }

  // Events are queued, so that the handler never runs inside a call from the server's owner.
  void tell(News news) {
    if (!on_news_) return;
    if (news_.empty()) asio::post(*loop_, [task = guarded([] {})] { task({}); });
    news_.push_back(std::move(news));
  }

  void deliver_news() {
    while (!news_.empty()) {
      const News next = std::move(news_.front());
      news_.pop_front();
      on_news_(next);
    }
  }

  std::function<void(asio::error_code)> guarded(std::function<void()> task) {
    return [weak = weak_from_this(), run = std::move(task)](asio::error_code cancelled) {
      const auto self = weak.lock();
      if (!self || cancelled) return;
      run();
      self->deliver_news();
    };
  }

  asio::io_context* loop_;
  Log log_;
  NewsHandler on_news_;
  std::deque<News> news_;
  std::uint16_t port_;
  std::unordered_map<ConnectionId, Connection> connections_;
  std::unordered_map<int, ConnectionId> lifelines_;  // By host.
  ConnectionId next_id_ = 0;
  Rosters rosters_;
  Silences silences_;
  AwakeClock clock_;
  bool is_beating_ = false;
  bool has_had_ranks_ = false;
  asio::steady_timer exit_status_timer_;
  asio::steady_timer heartbeat_timer_;
  Gate gate_;
};

Server::Server(asio::io_context& loop, const Endpoint& endpoint, const Secret& secret,
               std::optional<int> job_size, const Log& log, NewsHandler on_news)
    : state_(std::make_shared<State>(loop, endpoint.listen(), secret, job_size, log,
                                     std::move(on_news))) {}

Server::~Server() = default;

std::uint16_t Server::port() const { return state_->port(); }

bool Server::is_elastic() const { return state_->rosters().is_elastic(); }

void Server::rank_exited(int worker, const std::string& host, const std::string& how) {
  state_->rosters().rank_exited(worker, host, how);
}

void Server::form(const std::vector<int>& workers) { state_->rosters().form(workers); }

void Server::dismiss(int worker, const std::string& reason) {
  state_->rosters().dismiss(worker, reason);
}

void Server::announce(const HostsChanged& change) { state_->rosters().broadcast(change); }

bool Server::has_members() const { return state_->rosters().has_members(); }

bool Server::is_connected(int worker) const {
  return state_->rosters().connection_of(worker).has_value();
}

bool Server::awaits(int worker) const { return state_->rosters().awaits(worker); }

bool Server::hears_ranks() const { return state_->silences().has_answers(); }

bool Server::has_had_ranks() const { return state_->has_had_ranks(); }

Clock::duration Server::silence_of_host(int host) const { return state_->silence_of_host(host); }

std::optional<int> Server::first_to_leave(int worker) const {
  return state_->rosters().first_to_leave(worker);
}

Survey Server::survey() const {
  Survey survey = state_->rosters().survey();
  for (auto& [worker, entry] : survey.workers) {
    const auto connection = state_->rosters().connection_of(worker);
    if (connection) entry.silence = state_->silences().silence_of(*connection);
  }
  return survey;
}

bool Server::ask_for_stacks(int worker) {
  const auto connection = state_->rosters().connection_of(worker);
  if (connection) state_->send(*connection, AskStacks{});
  return connection.has_value();
}

}  // namespace hvd
