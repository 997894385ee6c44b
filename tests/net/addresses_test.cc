// Tests connecting to a list of addresses, and choosing the best one.
#include <catch2/catch.hpp>

#include "net/address_choice.h"
#include "net/dial.h"
#include "support/local_job.h"

namespace hvd::testing {
namespace {

using Catch::Matchers::Contains;

Finding answered(std::uint64_t microseconds = 0) {
  return {.has_answered = true, .probe_microseconds = microseconds};
}
Finding failed() { return {.has_failed = true}; }

std::optional<std::size_t> best(const std::vector<Findings>& by_prober,
                                AddressFamily family = AddressFamily::kAny) {
  return best_address({{"a", "10.0.0.1"}, {"b", "10.0.1.1"}, {"b", "fd00::1"}}, by_prober, family);
}

TEST_CASE("the first address that every prober reaches is the best") {
  CHECK(best({{answered(), answered(), answered()}}) == 0);
  CHECK(best({{answered(), answered(), answered()}, {failed(), answered(), answered()}}) == 1);
  CHECK(best({{answered(), answered(), answered()}, {Finding{}, Finding{}, answered()}}) == 2);
  CHECK(best({{failed(), Finding{}, failed()}}) == std::nullopt);
}

TEST_CASE("only a clear lead in a measurement overrules the order of claimed speeds") {
  CHECK(best({{answered(200), answered(100), answered(100)}}) == 0);
  CHECK(best({{answered(900), answered(100), answered(90)}}) == 1);
}

TEST_CASE("the choice can be kept to one family") {
  const std::vector<Findings> findings{{failed(), failed(), answered()}};
  CHECK(best(findings, AddressFamily::kIpv4) == std::nullopt);
  CHECK(best(findings, AddressFamily::kIpv6) == 2);
}

TEST_CASE("an address that never answers delays no other") {
  const LocalJob job(1);
  const RendezvousAddress server = job.address();
  const Descriptor mute = Endpoint::resolve("127.0.0.2", server.port).front().listen();
  const Reached reached = dial_encrypted({"127.0.0.2", "127.0.0.3", "127.0.0.1"}, server.port,
                                         server.secret, WaitLimit{});
  CHECK(reached.endpoint.host() == "127.0.0.1");
}

TEST_CASE("when no address will do, the error gives the reason for each") {
  const LocalJob job(1);
  const std::uint16_t port = job.address().port;
  CHECK_THROWS_WITH(
      dial_encrypted({"127.0.0.3", "127.0.0.1"}, port, Secret::generate(), WaitLimit{}),
      Contains("127.0.0.3:") && Contains("Connection refused") && Contains("refused our secret"));
}

TEST_CASE("the caller's check ends the wait for addresses that never answer") {
  const Descriptor mute = Endpoint::loopback().listen();
  const WaitLimit wait_limit{.check = [] { throw Error(ErrorKind::kInterrupted, "Ctrl-C"); }};
  CHECK_THROWS_WITH(
      dial_encrypted({"127.0.0.1"}, Endpoint::of(mute).port(), Secret("x"), wait_limit), "Ctrl-C");
}

}  // namespace
}  // namespace hvd::testing
