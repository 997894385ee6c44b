// Tests the backends' listeners against clients without the secret. All run in this process.
#include <poll.h>
#include <sys/stat.h>

#include <array>
#include <catch2/catch.hpp>

#include "backends/shm/attach.h"
#include "backends/shm/file_server.h"
#include "backends/shm/segment.h"
#include "backends/tcp/tcp_backend.h"
#include "net/blocking_io.h"
#include "net/dial.h"
#include "net/handshake.h"
#include "team.h"

namespace hvd::testing {
namespace {

using Catch::Matchers::Contains;

// The timeout is generous, since it only has to distinguish slow from hung.
WaitLimit a_while() { return {Deadline::after(std::chrono::seconds(20))}; }

Descriptor visit(const Endpoint& endpoint, std::string_view bytes) {
  Descriptor socket = connect_to(endpoint, a_while());
  ::send(socket.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
  return socket;
}

std::size_t count_bytes_until_closed(const Descriptor& socket) {
  std::array<char, 256> buffer{};
  for (std::size_t total = 0;;) {
    await_socket(socket, POLLIN, a_while());
    const ssize_t count = ::recv(socket.get(), buffer.data(), buffer.size(), 0);
    if (count <= 0) return total;
    total += count;
  }
}

TEST_CASE("clients without the secret neither take a later peer's place nor get its data") {
  JoinedRanks ranks(2);
  std::vector<Descriptor> strangers;
  run_ranks(2, [&](int rank) {
    const Group group = ranks.world(rank);
    if (rank == 1) {
      const ConnectorAddress address = address_of(group, 0, nullptr);
      const Endpoint listener = Endpoint::resolve(address.host, address.port).front();
      for (std::size_t count = 0; count < AuthenticatingListener::kMaxHandshakes + 20; ++count) {
        strangers.push_back(visit(listener, ""));
      }
      strangers.push_back(visit(listener, random_text(1000)));
      strangers.push_back(visit(listener, make_greeting()));
      strangers.push_back(visit(listener, std::string_view("\0\0\0\1", 4)));
      visit(listener, "").close();
      const Error refusal = error_of([&] { dial(listener, Secret::generate(), a_while()); });
      expect(refusal.kind() == ErrorKind::kProtocol, refusal.what());
    }
    TcpBackend backend(group, concatenate, nullptr);
    const std::vector sent(1000, static_cast<std::byte>(rank));
    std::vector received(1000, std::byte{9});
    Partition parts;
    for (const int peer : {0, 1}) parts.add(peer == rank ? 0 : sent.size());
    backend.alltoall({sent.data(), sent.size()}, parts, {received.data(), received.size()}, parts);
    expect(received == std::vector(1000, static_cast<std::byte>(1 - rank)), "the peer's bytes");
  });
  for (const Descriptor& stranger : strangers) {
    CHECK(count_bytes_until_closed(stranger) <= kGreetingBytes);
  }
}

TEST_CASE("shared memory is its owner's alone, and is handed over only for the secret") {
  const Secret secret = Secret::generate();
  const FileServer file_server(Segment::create_file(Segment::Shape::for_ranks(2)), secret, Log());
  const Descriptor silent = visit(Endpoint::abstract(file_server.socket_name()), "");
  const Error refusal =
      error_of([&] { fetch_file(file_server.socket_name(), Secret::generate(), a_while()); });
  CHECK_THAT(refusal.what(), Contains("refused our secret"));

  const Descriptor file = fetch_file(file_server.socket_name(), secret, a_while());
  struct stat status{};
  REQUIRE(::fstat(file.get(), &status) == 0);
  CHECK((status.st_mode & 0777) == 0600);
}

}  // namespace
}  // namespace hvd::testing
