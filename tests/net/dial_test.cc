// Outgoing connections.
#include "net/dial.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <catch2/catch.hpp>
#include <thread>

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

}  // namespace
}  // namespace hvd
