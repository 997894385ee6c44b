// Decides how long ranks may take to exit, which depends on who is ending the job.
#pragma once

#include <chrono>
#include <vector>

#include "common/environment.h"
#include "launcher/plan/options.h"

namespace hvd::launcher {

struct GracePeriods {
  // The time to SIGKILL when nobody else will send one, as after a failure or Ctrl-C.
  std::chrono::seconds usual{};
  // The signals by which a scheduler or Kubernetes ends the job, and the time to SIGKILL after one.
  std::vector<int> preemption_signals;
  std::chrono::seconds after_preemption{};
  // For this long after a scheduler's SIGUSR1 or SIGUSR2, a failed rank does not end the others.
  std::chrono::seconds after_warning{};
};

// `has_terminal` says whether somebody could press Ctrl-C.
GracePeriods resolve_grace_periods(const Options& options, const Environment& environment,
                                   bool has_terminal);

// Whether we run in a Slurm batch script whose shell would die of SIGTERM. Slurm then kills the
// script's other processes at once.
bool dies_with_batch_shell(const Options& options, const Environment& environment);

}  // namespace hvd::launcher
