// Tests the backends' listeners against clients without the secret. All run in this process.
#include <gloo/transport/tcp/context.h>
#include <gloo/transport/tcp/pair.h>
#include <malloc.h>
#include <poll.h>
#include <sys/stat.h>

#include <array>
#include <catch2/catch.hpp>

#include "backends/gloo/gloo_transport.h"
#include "backends/gloo/mesh.h"
#include "backends/gloo/peer_connector.h"
#include "backends/shm/attach.h"
#include "backends/shm/segment.h"
#include "common/wire.h"
#include "net/blocking_io.h"
#include "net/dial.h"
#include "net/handshake.h"
#include "team.h"

namespace hvd::testing {
namespace {

using Catch::Matchers::Contains;

// The timeout is generous, since it only has to distinguish slow from hung.
WaitLimit a_while() { return {Deadline::after(std::chrono::seconds(20))}; }

Endpoint endpoint_in(const std::string& connector_address) {
  WireReader reader(connector_address);
  const std::string host(reader.text());
  return Endpoint::resolve(host, reader.integer()).front();
}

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
      const Endpoint listener = endpoint_in(group.session->get("world/gloo/0>1", nullptr));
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
    Mesh mesh(group);
    mesh.connect({1 - rank}, nullptr);
    const std::vector sent(1000, static_cast<std::byte>(rank));
    std::vector received(1000, std::byte{9});
    mesh.exchange(1 - rank, sent, 1 - rank, received);
    expect(received == std::vector(1000, static_cast<std::byte>(1 - rank)), "the peer's bytes");
  });
  for (const Descriptor& stranger : strangers) {
    CHECK(count_bytes_until_closed(stranger) <= kGreetingBytes);
  }
}

TEST_CASE("a connection that is meant for another member or group is refused") {
  JoinedRanks ranks(3);
  const PeerConnector connector(ranks.world(0));
  const Group caller = ranks.world(2);
  const auto refusal = [&](const Group& group, int member) {
    return error_of([&] { connect_to_member(group, member, connector.address(), nullptr); }).kind();
  };
  CHECK(refusal(caller, 1) == ErrorKind::kProtocol);
  CHECK(refusal(caller.subgroup("other", {0, 2}), 0) == ErrorKind::kProtocol);
  CHECK(connect_to_member(caller, 0, connector.address(), nullptr));
}

TEST_CASE("nobody can connect to the listener that Gloo itself opens for a pair") {
  GlooDevice device("127.0.0.1");
  const auto context = device.create_context(0, 2);
  const auto& pair = context->createPair(1);
  const std::string address = pair->address().str();  // "[host]:port"
  const std::size_t end = address.find("]:");
  const Endpoint listener =
      Endpoint::resolve(address.substr(1, end - 1), std::stoi(address.substr(end + 2))).front();
  CHECK_THROWS_WITH(connect_to(listener, a_while()), "Network is unreachable");
}

TEST_CASE("Gloo's pair is as large in its library as in the headers that we derive from") {
  GlooDevice device("127.0.0.1");
  const auto context = device.create_context(0, 2);
  const std::size_t allocated = ::malloc_usable_size(context->createPair(1).get());
  constexpr std::size_t kMostRounding = 32;
  CHECK(allocated >= sizeof(gloo::transport::tcp::Pair));
  CHECK(allocated < sizeof(gloo::transport::tcp::Pair) + kMostRounding);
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
