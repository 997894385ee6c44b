// The real supervisor and rendezvous, with made-up agents and workers, on one thread and one clock.
//
// A seed fixes the hosts, the faults, and the delay of every message.
#pragma once

#include <cstdint>
#include <string>

namespace hvd::launcher {

struct SimulatedOutcome {
  std::string violation;  // Empty if every invariant held.
  std::string trace;
  bool is_elastic = false;
  int faults = 0;
  int generations = 0;
  int status = 0;
};

// With `hides_state`, workers never report who holds the state, so the job may lose it.
SimulatedOutcome simulate_job(std::uint64_t seed, bool hides_state = false);

}  // namespace hvd::launcher
