// Outgoing connections.
#include "net/dial.h"

#include <sys/socket.h>

#include <catch2/catch.hpp>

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

}  // namespace
}  // namespace hvd
