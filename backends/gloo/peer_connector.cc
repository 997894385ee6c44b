#include "backends/gloo/peer_connector.h"

#include <arpa/inet.h>
#include <fmt/core.h>
#include <sys/socket.h>

#include <cstring>
#include <optional>
#include <utility>

#include "common/error.h"
#include "common/wire.h"
#include "net/blocking_io.h"
#include "net/dial.h"
#include "net/endpoint.h"

namespace hvd {

namespace {

// Each connector has its own secret, so a connection that reaches any other listener of the job
// fails.
Secret secret_of(const Group& group, int member) {
  return Secret(group.session->secret().sign(fmt::format("{}/gloo/{}", group.name, member)));
}

// Reads only the index, since Gloo's own bytes may follow at once.
std::optional<int> read_member_index(const Descriptor& socket, const WaitLimit& wait_limit) {
  std::uint32_t index = 0;
  const std::string bytes = receive_exactly(socket, sizeof(index), wait_limit);
  if (bytes.size() < sizeof(index)) return std::nullopt;
  std::memcpy(&index, bytes.data(), sizeof(index));
  return static_cast<int>(ntohl(index));
}

}  // namespace

PeerConnector::PeerConnector(const Group& group)
    : listener_("hvd-peer-listen", Endpoint::resolve(group.address, 0).front(),
                secret_of(group, group.rank), group.log,
                [this](Descriptor socket) { admit(std::move(socket)); }),
      address_(encode_record(HostAndPort{group.address, listener_.port()})) {}

void PeerConnector::admit(Descriptor socket) {
  const std::scoped_lock lock(mutex_);
  sockets_.push_back(std::move(socket));
  admitted_.notify_one();
}

PeerConnector::Call PeerConnector::accept_member(const InterruptCheck& check) {
  while (true) {
    Descriptor socket = await_socket_of_member(check);
    // A member that closes before it sends its index has failed, and `check` will report that.
    if (const auto member = read_member_index(socket, {.check = check})) {
      return {*member, std::move(socket)};
    }
  }
}

Descriptor PeerConnector::await_socket_of_member(const InterruptCheck& check) {
  while (true) {
    std::unique_lock lock(mutex_);
    if (admitted_.wait_for(lock, WaitLimit::kCheckPeriod, [this] { return !sockets_.empty(); })) {
      Descriptor socket = std::move(sockets_.front());
      sockets_.pop_front();
      return socket;
    }
    lock.unlock();
    check();
  }
}

Descriptor connect_to_member(const Group& group, int member, const std::string& address,
                             const InterruptCheck& check) {
  const auto [host, port] = decode_record<HostAndPort>(address);
  Descriptor socket = dial(Endpoint::resolve(host, port).front(), secret_of(group, member),
                           {Deadline::after(group.silence_limit), check});
  // A new socket always has room for these few bytes.
  const std::uint32_t number = htonl(group.rank);
  if (::send(socket.get(), &number, sizeof(number), MSG_NOSIGNAL) < 0) throw system_error("send");
  return socket;
}

}  // namespace hvd
