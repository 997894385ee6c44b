// The hosts that Slurm, PBS or LSF gave to the job in which horovodrun runs.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "common/environment.h"
#include "launcher/plan/input_text.h"
#include "launcher/plan/options.h"

namespace hvd::launcher {

struct Allocation {
  Scheduler scheduler = Scheduler::kNone;
  std::vector<Host> hosts;  // A slot for each GPU if there are any, else for each task.
  int own_slots = 0;        // For kSlurmTask: those of this task alone.
};

// Each returns nothing outside its scheduler, and throws if the variables or files make no sense.
std::optional<Allocation> find_slurm_allocation(const Environment& environment);
std::optional<Allocation> find_pbs_allocation(const Environment& environment,
                                              const FileReader& read);
std::optional<Allocation> find_lsf_allocation(const Environment& environment,
                                              const FileReader& read);

// LSF's compute hosts, with the slots that LSF itself counts, which are cores.
std::vector<Host> lsf_cores(const Environment& environment, const FileReader& read);

}  // namespace hvd::launcher
