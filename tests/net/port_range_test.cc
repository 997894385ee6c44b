// Listeners within a range of ports.
#include "net/port_range.h"

#include <catch2/catch.hpp>
#include <cstdlib>
#include <set>

#include "common/scope_exit.h"
#include "net/endpoint.h"

namespace hvd {
namespace {

using Catch::Matchers::Contains;

TEST_CASE("a port range is two ports in order") {
  CHECK(PortRange::parse("1-65535")->size() == 65535);
  CHECK(PortRange::parse(" 050 - 50")->text() == "50-50");
  CHECK_FALSE(PortRange::read(Environment()));
  const std::string bad = GENERATE("5000", "-", "0-10", "10-9", "1-65536", "1-2-3", "-1-5", "a-b");
  CHECK_THROWS_WITH(
      PortRange::read(Environment(Environment::Variables{{"HOROVOD_PORT_RANGE", bad}})),
      Contains("HOROVOD_PORT_RANGE must be LOW-HIGH") && Contains(bad));
}

TEST_CASE("listeners take every free port of the range, but no reserved one") {
  // These ports lie below those that the kernel hands out. Any that is in use is skipped.
  const PortRange range{23450, 23459};
  range.adopt();
  const ScopeExit restore([] { ::unsetenv("HOROVOD_PORT_RANGE"); });  // NOLINT(concurrency-*)
  const ReservedPort reserved = reserve_port();
  std::set ports{reserved.port()};
  std::vector<Descriptor> listeners;
  const auto exhaust = [&] {
    for (;;) {
      listeners.push_back((listeners.size() % 2 ? Endpoint::any() : Endpoint::loopback()).listen());
      REQUIRE(ports.insert(Endpoint::of(listeners.back()).port()).second);
    }
  };
  CHECK_THROWS_WITH(exhaust(), Contains("any port of 23450-23459") && Contains("--port-range"));
  CHECK_THROWS_WITH(reserve_port(), Contains("any port of 23450-23459"));
  CHECK(*ports.begin() >= range.low);
  CHECK(*ports.rbegin() <= range.high);

  const std::uint16_t freed = Endpoint::of(listeners.at(0)).port();
  listeners[0].close();
  CHECK(Endpoint::of(Endpoint::any().listen()).port() == freed);
  CHECK_NOTHROW(Endpoint::any(reserved.port()).listen());
}

}  // namespace
}  // namespace hvd
