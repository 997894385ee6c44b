#include <catch2/catch.hpp>

#include "common/environment.h"
#include "simulator/simulation.h"

namespace hvd::testing {
namespace {

// HVD_SIM_SEED replays one seed and prints its trace. HVD_SIM_RUNS sets how many seeds are tried.
TEST_CASE("random jobs keep every invariant of negotiation and fusion", "[simulator]") {
  const Environment environment = Environment::current();
  if (const auto seed = environment.integer("HVD_SIM_SEED", 0, INT64_MAX)) {
    const SimulationReport report = simulate(*seed);
    WARN(report.trace);
    REQUIRE(report.violation.empty());
    return;
  }
  SimulationReport total;
  const std::int64_t runs = environment.integer("HVD_SIM_RUNS", 100, INT64_MAX).value_or(500);
  for (std::int64_t seed = 0; seed < runs; ++seed) {
    const SimulationReport report = simulate(seed);
    INFO(report.violation << "\nReplay: HVD_SIM_SEED=" << seed << " runtime_tests [simulator]");
    REQUIRE(report.violation.empty());
    total.agreed += report.agreed > 0 ? 1 : 0;
    total.refused += report.refused > 0 ? 1 : 0;
    total.unanimous_rounds += report.unanimous_rounds > 0 ? 1 : 0;
    total.had_death |= report.had_death;
  }
  CHECK(total.agreed > runs / 2);
  CHECK(total.refused > runs / 2);
  CHECK(total.unanimous_rounds > runs / 2);
  CHECK(total.had_death);
}

TEST_CASE("the simulator finds a planted fault, and its seed replays it exactly") {
  std::uint64_t seed = 0;
  while (seed < 100 && simulate(seed, Sabotage::kUnequalCaches).violation.empty()) ++seed;
  const SimulationReport first = simulate(seed, Sabotage::kUnequalCaches);
  const SimulationReport replay = simulate(seed, Sabotage::kUnequalCaches);
  REQUIRE_FALSE(first.violation.empty());
  CHECK(replay.violation == first.violation);
  CHECK(replay.trace == first.trace);
  CHECK(simulate(seed).violation.empty());
}

}  // namespace
}  // namespace hvd::testing
