// Runs the real negotiation and fusion of many ranks on one thread, in an order that a seed fixes.
#pragma once

#include <cstdint>
#include <string>

namespace hvd::testing {

struct SimulationReport {
  std::string violation;  // Empty if every invariant held.
  std::string trace;      // One line for each event.
  int agreed = 0;
  int refused = 0;
  int unanimous_rounds = 0;
  bool had_death = false;
};

// An injected fault, to show that the invariant checks detect it.
enum class Sabotage : std::uint8_t { kNone, kUnequalCaches };

SimulationReport simulate(std::uint64_t seed, Sabotage sabotage = Sabotage::kNone);

}  // namespace hvd::testing
