#include "rendezvous/server.h"

#include <utility>

#include <asio/io_context.hpp>
#include <asio/steady_timer.hpp>
#include <unordered_map>

#include "rendezvous/channel.h"
#include "rendezvous/gate.h"
#include "rendezvous/rosters.h"

namespace hvd {
namespace {

// A dying process closes its sockets a moment before its agent can learn its exit status.
constexpr std::chrono::milliseconds kExitStatusGrace{500};

}  // namespace

class Server::State : public std::enable_shared_from_this<State> {
 public:
  State(asio::io_context& loop, Descriptor listener, const Secret& secret, int job_size,
        const Log& log)
      : loop_(&loop),
        log_(log),
        port_(Endpoint::of(listener).port()),
        rosters_(job_size,
                 [this](ConnectionId to, const ServerMessage& message) {
                   channels_.at(to)->send(encode(message));
                 }),
        exit_status_timer_(loop),
        gate_(loop, std::move(listener), secret, log,
              [this](Descriptor socket) { admit(std::move(socket)); }) {}

  std::uint16_t port() const { return port_; }
  Rosters& rosters() { return rosters_; }

 private:
  void admit(Descriptor socket) {
    const ConnectionId id = next_id_++;
    channels_[id] = std::make_unique<Channel>(
        *loop_, std::move(socket), kMaxRendezvousFrame,
        Channel::Handlers{
            .on_frame =
                [this, id](std::string_view frame) {
                  rosters_.receive(id, decode_rank_message(frame));
                },
            .on_close = [this, id](const std::string& reason) { forget(id, reason); }});
  }

  void forget(ConnectionId id, const std::string& reason) {
    log_.write(LogLevel::kTrace, "a rendezvous connection ended: " + reason);
    channels_.erase(id);
    if (!rosters_.connection_lost(id)) return;
    exit_status_timer_.expires_after(kExitStatusGrace);
    exit_status_timer_.async_wait([weak = weak_from_this()](asio::error_code cancelled) {
      const auto self = weak.lock();
      if (self && !cancelled) self->rosters_.blame_vanished();
    });
  }

  asio::io_context* loop_;
  Log log_;
  std::uint16_t port_;
  std::unordered_map<ConnectionId, std::unique_ptr<Channel>> channels_;
  ConnectionId next_id_ = 0;
  Rosters rosters_;
  asio::steady_timer exit_status_timer_;
  Gate gate_;
};

Server::Server(asio::io_context& loop, const Endpoint& endpoint, const Secret& secret, int job_size,
               const Log& log)
    : state_(std::make_shared<State>(loop, endpoint.listen(), secret, job_size, log)) {}

Server::~Server() = default;

std::uint16_t Server::port() const { return state_->port(); }

void Server::rank_exited(int rank, const std::string& host, const std::string& how) {
  state_->rosters().rank_exited(rank, host, how);
}

bool Server::has_members() const { return state_->rosters().has_members(); }

std::optional<int> Server::first_to_leave(int rank) const {
  return state_->rosters().first_to_leave(rank);
}

}  // namespace hvd
