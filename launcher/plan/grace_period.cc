#include "launcher/plan/grace_period.h"

#include <unistd.h>

#include <algorithm>
#include <csignal>

#include "launcher/system/descendants.h"

namespace hvd::launcher {

GracePeriods resolve_grace_periods(const Options& options, const Environment& environment,
                                   bool has_terminal) {
  constexpr std::chrono::seconds kUsual{5};
  // Whatever ends the job, the ranks then write their last commit.
  constexpr std::chrono::seconds kWithResumeFolder = std::chrono::minutes(2);
  // A job cannot learn when its scheduler will send SIGKILL. This limit is meant to come later, and
  // only ends a job whose SIGTERM came from somebody else, such as kill(1).
  constexpr std::chrono::seconds kAfterPreemption = std::chrono::hours(1);
  // LSF warns ten minutes before its run limit kills a job. Slurm and Grid Engine default to one.
  constexpr std::chrono::seconds kAfterWarning = std::chrono::minutes(10);

  GracePeriods periods{.usual = options.grace_period.value_or(
                           options.resume_directory.empty() ? kUsual : kWithResumeFolder)};
  periods.after_preemption =
      options.grace_period.value_or(std::max(periods.usual, kAfterPreemption));
  const bool is_scheduled = options.scheduler != Scheduler::kNone;
  if (is_scheduled) periods.after_warning = options.grace_period.value_or(kAfterWarning);
  if (is_scheduled || environment.text("KUBERNETES_SERVICE_HOST")) {
    periods.preemption_signals.push_back(SIGTERM);
  }
  // LSF sends SIGINT first, then SIGTERM, and then SIGKILL.
  if (options.scheduler == Scheduler::kLsf && !has_terminal) {
    periods.preemption_signals.push_back(SIGINT);
  }
  return periods;
}

bool dies_with_batch_shell(const Options& options, const Environment& environment) {
  // salloc sets the task's pid too, but not the node's name.
  if (options.scheduler != Scheduler::kSlurmJob || !environment.text("SLURMD_NODENAME"))
    return false;
  const auto shell = parse_integer(environment.text("SLURM_TASK_PID").value_or(""));
  if (!shell || *shell == ::getpid()) return false;
  const std::optional<bool> survives = handles_signal(static_cast<pid_t>(*shell), SIGTERM);
  return survives.has_value() && !*survives;
}

}  // namespace hvd::launcher
