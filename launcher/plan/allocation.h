// Decides a job's hosts and size, from the options and from the allocation of Slurm, PBS or LSF.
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
  std::vector<Host> hosts;  // A host has a slot for each GPU, or without GPUs for each task.
  int own_slots = 0;        // For kSlurmTask: the slots of this task alone.
};

// Each returns nothing outside its scheduler, and throws if the variables or files are malformed.
std::optional<Allocation> find_slurm_allocation(const Environment& environment);
std::optional<Allocation> find_pbs_allocation(const Environment& environment,
                                              const FileReader& read);
std::optional<Allocation> find_lsf_allocation(const Environment& environment,
                                              const FileReader& read);

// LSF's compute hosts, with a slot for each core, as LSF counts them.
std::vector<Host> lsf_cores(const Environment& environment, const FileReader& read);

}  // namespace hvd::launcher
