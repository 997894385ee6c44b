// The estimate of the server's clock, from round trips.
#include "rendezvous/timeline/clock_offset.h"

#include <catch2/catch.hpp>

namespace hvd {
namespace {

TEST_CASE("the shortest round trip gives the offset, until the clocks may have drifted") {
  constexpr std::uint64_t kStart = 9'000'000'000;
  const auto ahead = static_cast<std::uint64_t>(GENERATE(5'000'000, -5'000'000));
  ClockOffset offset;
  // The answer takes 100 µs, and the question this long.
  const auto sample = [&](std::uint64_t sent, std::uint64_t way_there) {
    offset.add_sample(sent, sent + way_there + ahead, sent + way_there + 100);
    return offset.value() - ahead;
  };
  CHECK(sample(kStart, 2100) == 1000);
  CHECK(sample(kStart + 10'000, 100) == 0);
  CHECK(sample(kStart + 20'000, 300) == 0);
  CHECK(sample(kStart + 60'000'000, 300) == 100);
}

TEST_CASE("a host that may share the server's clock gets no offset") {
  ClockOffset offset;
  CHECK_FALSE(offset.is_known());
  offset.add_sample(1000, 1090, 1100);
  CHECK((offset.is_known() && offset.value() == 0));
}

}  // namespace
}  // namespace hvd
