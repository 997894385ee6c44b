#include "backends/gloo/switchboard.h"

#include <arpa/inet.h>
#include <fmt/core.h>
#include <poll.h>
#include <sys/socket.h>

#include <utility>

#include <asio/io_context.hpp>
#include <optional>

#include "common/error.h"
#include "common/record.h"
#include "common/thread.h"
#include "rendezvous/dial.h"
#include "rendezvous/endpoint.h"

namespace hvd {

struct SwitchboardAddress {
  std::string host;
  std::uint16_t port = 0;
};
static auto fields_of(SwitchboardAddress& it) { return std::tie(it.host, it.port); }

namespace {

// Each connector has its own secret, so a connection that reaches any other listener of the job
// fails.
Secret secret_of(const Group& group, int member) {
  return Secret(group.session->secret().sign(fmt::format("{}/gloo/{}", group.name, member)));
}

// Takes no more than the caller's number, since Gloo's bytes may follow at once.
std::optional<int> read_caller(const Descriptor& socket, const Patience& patience) {
  std::uint32_t number = 0;
  for (std::size_t received = 0; received < sizeof(number);) {
    await_socket(socket, POLLIN, patience);
    const ssize_t count = ::recv(socket.get(), reinterpret_cast<char*>(&number) + received,
                                 sizeof(number) - received, 0);
    if (count < 0 && (errno == EAGAIN || errno == EINTR)) continue;
    if (count <= 0) return std::nullopt;
    received += count;
  }
  return static_cast<int>(ntohl(number));
}

}  // namespace

Switchboard::Switchboard(const Group& group)
    : loop_(std::make_unique<asio::io_context>(1)),
      gate_(*loop_, listen(group.address), secret_of(group, group.rank), group.log,
            [this](Descriptor socket) { admit(std::move(socket)); }),
      thread_(start_thread("hvd-switchboard", [this] { loop_->run(); })) {}

Switchboard::~Switchboard() {
  loop_->stop();
  thread_.join();
}

Descriptor Switchboard::listen(const std::string& host) {
  Descriptor listener = Endpoint::resolve(host, 0).front().listen();
  address_ = encode_record(SwitchboardAddress{host, Endpoint::of(listener).port()});
  return listener;
}

void Switchboard::admit(Descriptor socket) {
  const std::scoped_lock lock(mutex_);
  sockets_.push_back(std::move(socket));
  admitted_.notify_one();
}

Switchboard::Call Switchboard::await_call(const InterruptCheck& check) {
  while (true) {
    Descriptor socket = await_socket_of_member(check);
    // A member that closes before it sends its index has failed, and `check` will report that.
    if (const auto member = read_caller(socket, {.check = check})) {
      return {*member, std::move(socket)};
    }
  }
}

Descriptor Switchboard::await_socket_of_member(const InterruptCheck& check) {
  while (true) {
    std::unique_lock lock(mutex_);
    if (admitted_.wait_for(lock, Patience::kCheckPeriod, [this] { return !sockets_.empty(); })) {
      Descriptor socket = std::move(sockets_.front());
      sockets_.pop_front();
      return socket;
    }
    lock.unlock();
    check();
  }
}

Descriptor call_member(const Group& group, int member, const std::string& address,
                       const InterruptCheck& check) {
  const auto [host, port] = decode_record<SwitchboardAddress>(address);
  Descriptor socket = dial(Endpoint::resolve(host, port).front(), secret_of(group, member),
                           {Deadline::after(group.silence_limit), check});
  // A new socket always has room for these few bytes.
  const std::uint32_t number = htonl(group.rank);
  if (::send(socket.get(), &number, sizeof(number), MSG_NOSIGNAL) < 0) throw system_error("send");
  return socket;
}

}  // namespace hvd
