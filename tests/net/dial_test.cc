// Outgoing connections.
#include "net/dial.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>

#include <array>
#include <asio/io_context.hpp>
#include <atomic>
#include <catch2/catch.hpp>
#include <future>
#include <thread>

#include "net/blocking_io.h"
#include "net/dial_attempt.h"
#include "net/link_health.h"
#include "net/listener.h"

namespace hvd {
namespace {

using namespace std::chrono_literals;

TEST_CASE("a Unix socket whose backlog is full does not count as connected") {
  const Endpoint endpoint = Endpoint::abstract(Secret::generate().text());
  const Descriptor listener = endpoint.listen();
  REQUIRE(::listen(listener.get(), 0) == 0);  // Linux then queues one connection.
  const Descriptor first = connect_to(endpoint, {Deadline::after(60'000ms)});
  CHECK_THROWS_AS(connect_to(endpoint, {Deadline::after(100ms)}), Error);

  const Descriptor accepted(::accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC));
  const Descriptor second = connect_to(endpoint, {Deadline::after(60'000ms)});
  CHECK(::send(second.get(), "x", 1, MSG_NOSIGNAL) == 1);
}

TEST_CASE("a listener that closes while a connection is half open is noticed") {
  Descriptor listener = Endpoint::loopback().listen();
  const Endpoint endpoint = Endpoint::of(listener);
  const int seconds = 60;  // For so long, a connection without data stays half open.
  REQUIRE(::setsockopt(listener.get(), IPPROTO_TCP, TCP_DEFER_ACCEPT, &seconds, sizeof(int)) == 0);
  const std::jthread closer([&] {
    std::this_thread::sleep_for(100ms);
    listener = Descriptor();
  });
  CHECK_THROWS_WITH(dial(endpoint, Secret::generate(), {Deadline::after(20s)}),
                    Catch::Contains("refused"));
}

WaitLimit a_while() { return {Deadline::after(20s)}; }

TEST_CASE("a caller that is dropped before it has seen its connect succeed dials again") {
  const Secret secret = Secret::generate();
  Descriptor place = Endpoint::loopback().listen();
  asio::io_context loop(1);
  DialAttempt::Result result;
  const DialAttempt attempt(loop, Endpoint::of(place), secret, AfterHandshake::kClear,
                            [&](DialAttempt::Result outcome) {
                              result = std::move(outcome);
                              loop.stop();
                            });
  loop.run_one();  // The caller connects, and then stands still, as it would after Ctrl-Z.

  await_socket(place, POLLIN, a_while());
  Descriptor accepted(::accept(place.get(), nullptr, nullptr));
  reset_on_close(accepted.get());  // As a listener does when a handshake takes too long.
  accepted.close();

  const AuthenticatingListener listener(loop, std::move(place), secret, Log(), [](Descriptor) {});
  loop.run_for(20s);
  INFO((result.error ? result.error->what() : ""));
  CHECK(result.socket);
}

// Listens at `place`, and passes the bytes of one connection on to `target` and back.
std::jthread start_relay(const Descriptor& place, const Endpoint& target) {
  return std::jthread([&place, target] {
    await_socket(place, POLLIN, a_while());
    const std::array ends{Descriptor(::accept(place.get(), nullptr, nullptr)),
                          connect_to(target, a_while())};
    std::array<pollfd, 2> watched{{{ends[0].get(), POLLIN}, {ends[1].get(), POLLIN}}};
    while (::poll(watched.data(), watched.size(), 20'000) > 0) {
      const int from = watched[0].revents != 0 ? 0 : 1;
      const std::string bytes = receive_some(ends.at(from), 4096, a_while());
      if (bytes.empty() || !send_all(ends.at(1 - from), bytes, a_while())) return;
    }
  });
}

TEST_CASE("after the proof, both ends have a plain socket with no byte of TLS in it") {
  const Secret secret = Secret::generate();
  const Endpoint place =
      GENERATE(Endpoint::loopback(), Endpoint::any(), Endpoint::abstract(random_text(16)));
  std::promise<Descriptor> accepted;
  const BackgroundListener listener("test", place, secret, Log(), [&](Descriptor socket) {
    send_all(socket, "at once", a_while());
    accepted.set_value(std::move(socket));
  });
  const bool is_tcp = place.address()->sa_family != AF_UNIX;
  const Descriptor caller = dial(
      is_tcp ? Endpoint::resolve("127.0.0.1", listener.port()).front() : place, secret, a_while());
  send_all(caller, "reply", a_while());
  CHECK(receive_some(caller, 100, a_while()) == "at once");
  CHECK(receive_some(accepted.get_future().get(), 100, a_while()) == "reply");
}

TEST_CASE("a relay cannot pass on the proof for a connection in the clear") {
  const Secret secret = Secret::generate();
  std::atomic<int> members = 0;
  BackgroundListener listener("test", Endpoint::loopback(), secret, Log(),
                              [&](const Descriptor&) { ++members; });
  const bool has_same_port = GENERATE(true, false);
  const Descriptor place = (has_same_port ? Endpoint::resolve("127.0.0.2", listener.port()).front()
                                          : Endpoint::loopback())
                               .listen();
  const std::jthread relay =
      start_relay(place, Endpoint::resolve("127.0.0.1", listener.port()).front());
  CHECK_THROWS_WITH(dial(Endpoint::of(place), secret, a_while()),
                    Catch::Contains("a relay") && Catch::Contains(Endpoint::of(place).describe()));
  listener.stop();
  CHECK(members == 0);
}

TEST_CASE("an encrypted connection works through a forwarded port") {
  const Secret secret = Secret::generate();
  Descriptor socket = Endpoint::loopback().listen();
  const Descriptor place = Endpoint::loopback().listen();
  const std::jthread relay = start_relay(place, Endpoint::of(socket));
  asio::io_context loop(1);
  std::optional<EncryptedSocket> member;
  const AuthenticatingListener listener(loop, std::move(socket), Credentials(secret), Log(),
                                        [&](EncryptedSocket it) { member = std::move(it); });
  auto dialled = std::async(std::launch::async, [&] {
    return dial_encrypted({"127.0.0.1"}, Endpoint::of(place).port(), secret, a_while());
  });
  while (!member) REQUIRE(loop.run_one_for(20s) == 1);
  EncryptedSocket caller = dialled.get().connection;
  caller.tls.send("text");
  CHECK(member->tls.receive(caller.tls.take_output()) == "text");
}

}  // namespace
}  // namespace hvd
