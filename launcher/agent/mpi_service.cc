#include "launcher/agent/mpi_service.h"

#include <fmt/core.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <limits>
#include <random>
#include <utility>

#include "common/error.h"
#include "launcher/agent/mpi_variables.h"
#include "net/dial.h"
#include "net/endpoint.h"
#include "net/peer_identity.h"
#include "net/secret.h"

namespace hvd::launcher {

Connection::Connection(EventLoop& loop, Descriptor socket, Handlers handlers)
    : socket_(loop, std::move(socket)), handlers_(std::move(handlers)) {
  const int yes = 1;
  ::setsockopt(socket_.fd(), IPPROTO_TCP, TCP_NODELAY, &yes, sizeof(yes));
  socket_.when_readable([this] { read(); });
}

void Connection::send(std::string_view bytes) {
  const bool is_waiting = !unsent_.empty();
  unsent_ += bytes;
  if (!is_waiting) write();
}

void Connection::read() {
  std::array<char, 16384> bytes{};
  const ssize_t count = ::recv(socket_.fd(), bytes.data(), bytes.size(), 0);
  const Handlers handlers = handlers_;  // Copied, since a handler may destroy this object.
  if (count == 0 || (count < 0 && errno != EAGAIN)) return handlers.on_end();
  socket_.when_readable([this] { read(); });
  if (count > 0) handlers.on_bytes({bytes.data(), static_cast<std::size_t>(count)});
}

void Connection::write() {
  const ssize_t count = ::send(socket_.fd(), unsent_.data(), unsent_.size(), MSG_NOSIGNAL);
  if (count < 0 && errno != EAGAIN) return unsent_.clear();
  if (count > 0) unsent_.erase(0, static_cast<std::size_t>(count));
  if (!unsent_.empty()) socket_.when_writable([this] { write(); });
}

namespace {

// Well above a line of PMI, and the first message of PMIx.
constexpr std::size_t kMaxUnread = 8192;
constexpr std::chrono::seconds kConnectLimit{10};

int random_id() {
  std::random_device random;
  return std::uniform_int_distribution(1, std::numeric_limits<int>::max())(random);
}

}  // namespace

MpiService::MpiService(EventLoop& loop, MpiWorld world, HostLayout host, Machine machine,
                       Environment environment, std::function<void(const Report&)> send)
    : loop_(&loop),
      world_(std::move(world)),
      host_(std::move(host)),
      machine_(machine),
      environment_(std::move(environment)),
      send_(std::move(send)),
      pmix_library_(find_pmix_library(environment_)),
      pmix_directory_(PmixProcess::choose_directory(environment_)),
      pmi_id_(random_id()) {}

void MpiService::add_rank(int rank, Environment& environment) {
  Descriptor listener = Endpoint::loopback().listen();
  const bool shares_machine = machine_.rank_count > std::ssize(host_.ranks);
  direct_mpi_to({.port = Endpoint::of(listener).port(),
                 .rank = rank,
                 .pmi_id = pmi_id_,
                 .world_name = pmix_library_.empty() ? "" : world_.name,
                 .host_name = host_.name,
                 .is_oversubscribed = machine_.rank_count > machine_.cores,
                 .private_directory = shares_machine ? pmix_directory_ : ""},
                environment);
  listeners_.try_emplace(
      rank, loop_->context(), std::move(listener),
      [this, rank](Descriptor socket) { accept(rank, std::move(socket)); },
      [this, rank](const Error& error) {
        send_(report::MpiFailed{rank, error.what()});
        listeners_.erase(rank);
      });
}

void MpiService::release(const order::MpiRelease& release) {
  bool has_learned = false;
  for (Caller& caller : callers_) {
    if (!std::exchange(caller.is_in_barrier, false)) continue;
    if (!std::exchange(has_learned, true)) pmi1_.learn(release.data);
    caller.client->send(Pmi1Server::kBarrierAnswer);
  }
  if (pmix_ && !has_learned) pmix_->send(release);
}

void MpiService::accept(int rank, Descriptor socket) {
  if (peer_user(socket).value_or(::geteuid()) != ::geteuid()) return;
  Caller& caller = callers_.emplace_back();
  caller.rank = rank;
  caller.client.emplace(
      *loop_, std::move(socket),
      Connection::Handlers{[this, &caller](std::string_view bytes) { hear(caller, bytes); },
                           [this, &caller] { hang_up(caller); }});
}

void MpiService::hear(Caller& caller, std::string_view bytes) {
  caller.unread += bytes;
  try {
    if (caller.protocol == Protocol::kUnknown) identify(caller);
    if (caller.protocol == Protocol::kPmix) return pass_on(caller);
    if (caller.unread.size() > kMaxUnread) return hang_up(caller);
    if (caller.protocol == Protocol::kPmi1) answer_lines(caller);
  } catch (const Error& error) {
    send_(report::MpiFailed{caller.rank, error.what()});
    hang_up(caller);
  }
}

// Until a client has shown the PMI id or the PMIx namespace, which are secret, it gets no answer.
void MpiService::identify(Caller& caller) {
  const std::string_view unread = caller.unread;
  if (unread.starts_with(fmt::format("cmd=initack pmiid={}\n", pmi_id_)) ||
      unread.starts_with(fmt::format("cmd=initack pmiid={} ", pmi_id_))) {
    caller.protocol = Protocol::kPmi1;
  } else if (!pmix_library_.empty() && unread.find(world_.name) != std::string_view::npos) {
    caller.protocol = Protocol::kPmix;
  } else {
    return;
  }
  caller.holds_place = std::ranges::none_of(callers_, [&](const Caller& other) {
    return other.rank == caller.rank && other.holds_place;
  });
  if (caller.holds_place) {
    send_(report::MpiEntered{caller.rank});
  } else if (caller.protocol == Protocol::kPmi1) {
    caller.own_world.emplace(MpiWorld{random_text(world_.name.size()), {{host_.name, 1}}});
  } else {
    // PMIx takes the rank from the environment, so this process cannot be given a world of its own.
    throw Error(ErrorKind::kProtocol, "a second process of that rank has started Open MPI");
  }
}

void MpiService::answer_lines(Caller& caller) {
  for (std::size_t end = 0; (end = caller.unread.find('\n')) != std::string::npos;) {
    const std::string_view line = std::string_view(caller.unread).substr(0, end);
    const Pmi1Server::Outcome outcome =
        caller.own_world ? caller.own_world->handle(0, line) : pmi1_.handle(caller.rank, line);
    caller.unread.erase(0, end + 1);
    caller.client->send(outcome.answer);
    switch (outcome.effect) {
      case Pmi1Server::Effect::kNone:
        break;
      case Pmi1Server::Effect::kBarrier:
        caller.is_in_barrier = caller.holds_place;
        caller.holds_place ? send_(report::MpiFence{1, pmi1_.take_new_entries()})
                           : caller.client->send(Pmi1Server::kBarrierAnswer);
        break;
      case Pmi1Server::Effect::kFinalize:
        if (std::exchange(caller.holds_place, false)) send_(report::MpiFinalized{caller.rank});
        break;
      case Pmi1Server::Effect::kAbort:
        if (!caller.holds_place) return hang_up(caller);
        send_(report::MpiAborted{caller.rank, outcome.exit_code});
        break;
    }
  }
}

void MpiService::pass_on(Caller& caller) {
  if (!pmix_) {
    pmix_.emplace(*loop_, pmix_library_, pmix_directory_, environment_, world_, host_,
                  [this](const Report& report) { on_pmix_report(report); });
  }
  if (pmix_port_ == 0) return;
  if (!caller.server) {
    const Endpoint endpoint = Endpoint::resolve(Endpoint::loopback().host(), pmix_port_).front();
    Descriptor socket;
    try {
      socket = connect_to(endpoint, {Deadline::after(kConnectLimit)});
    } catch (const Error& error) {
      throw Error(error.kind(), fmt::format("cannot reach the PMIx server: {}", error.what()));
    }
    caller.server.emplace(
        *loop_, std::move(socket),
        Connection::Handlers{[&caller](std::string_view bytes) { caller.client->send(bytes); },
                             [this, &caller] { hang_up(caller); }});
  }
  caller.server->send(std::exchange(caller.unread, {}));
}

void MpiService::on_pmix_report(const Report& report) {
  const auto* ready = std::get_if<report::Ready>(&report);
  if (ready == nullptr) return send_(report);
  pmix_port_ = static_cast<std::uint16_t>(parse_integer(ready->address).value_or(0));
  for (auto next = callers_.begin(); next != callers_.end();) {
    Caller& caller = *next++;
    if (caller.protocol != Protocol::kPmix) continue;
    if (ready->error.empty()) {
      hear(caller, "");
    } else {
      send_(report::MpiFailed{caller.rank, ready->error});
      hang_up(caller);
    }
  }
  // The next client starts a new process. It is safe for this handler to destroy its own channel.
  if (!ready->error.empty()) pmix_.reset();
}

void MpiService::hang_up(const Caller& caller) {
  callers_.remove_if([&caller](const Caller& each) { return &each == &caller; });
}

}  // namespace hvd::launcher
