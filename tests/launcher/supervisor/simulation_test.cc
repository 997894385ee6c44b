#include <catch2/catch.hpp>

#include "common/environment.h"
#include "simulator/simulated_job.h"

namespace hvd::launcher {
namespace {

// HVD_SIM_SEED replays one seed and prints its trace. HVD_SIM_RUNS sets how many seeds are tried.
TEST_CASE("random faults end with the right root cause, or with no commit lost", "[simulator]") {
  const Environment environment = Environment::current();
  if (const auto seed = environment.integer("HVD_SIM_SEED", 0, INT64_MAX)) {
    const SimulatedOutcome outcome = simulate_job(*seed);
    WARN(outcome.trace);
    REQUIRE(outcome.violation.empty());
    return;
  }
  std::int64_t blamed = 0;
  std::int64_t recovered = 0;
  const std::int64_t runs = environment.integer("HVD_SIM_RUNS", 100, INT64_MAX).value_or(500);
  for (std::int64_t seed = 0; seed < runs; ++seed) {
    const SimulatedOutcome outcome = simulate_job(seed);
    INFO(outcome.violation << "\nReplay: HVD_SIM_SEED=" << seed << " launcher_tests [simulator]");
    REQUIRE(outcome.violation.empty());
    blamed += !outcome.is_elastic && outcome.status != 0 ? 1 : 0;
    recovered += outcome.generations > 2 && outcome.status == 0 ? 1 : 0;
  }
  CHECK(blamed > runs / 10);
  CHECK(recovered > runs / 10);
}

TEST_CASE("the simulator notices a lost commit, and its seed replays it exactly") {
  std::uint64_t seed = 0;
  while (seed < 5000 && simulate_job(seed, /*hides_state=*/true).violation.empty()) ++seed;
  const SimulatedOutcome first = simulate_job(seed, /*hides_state=*/true);
  CHECK(first.violation == "a committed step is lost");
  CHECK(simulate_job(seed, /*hides_state=*/true).trace == first.trace);
  CHECK(simulate_job(seed).violation.empty());
}

}  // namespace
}  // namespace hvd::launcher
