// Decides a job's hosts and size, from the options and from the scheduler's allocation.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "common/environment.h"
#include "launcher/plan/hosts.h"
#include "launcher/plan/options.h"
#include "launcher/system/text.h"

namespace hvd::launcher {

struct Allocation {
  Scheduler scheduler = Scheduler::kNone;
  std::vector<Host> hosts;  // A host has a slot for each GPU, or without GPUs for each task.
  SrunOptions srun_options;
  std::vector<std::string> warnings;
};

// Each returns nothing outside its scheduler, and throws if the variables or files are malformed.
std::optional<Allocation> find_slurm_allocation(const Environment& environment,
                                                const CommandRunner& run);
std::optional<Allocation> find_pbs_allocation(const Environment& environment,
                                              const FileReader& read);
std::optional<Allocation> find_lsf_allocation(const Environment& environment,
                                              const FileReader& read, const CommandRunner& run);
std::optional<Allocation> find_grid_engine_allocation(const Environment& environment,
                                                      const FileReader& read);

// LSF's compute hosts, with a slot for each core, as LSF counts them.
std::vector<Host> lsf_cores(const Environment& environment, const FileReader& read);

// Helpers that assign slots to hosts.

void give_each(std::vector<Host>& hosts, int slots);

// Scales the slots up until there are `total`. Does nothing if there are enough.
void scale_slots_to(std::vector<Host>& hosts, int total);

// How many GPUs a variable such as CUDA_VISIBLE_DEVICES lists.
int count_devices(const Environment& environment, std::string_view variable);

// Fills in the hosts and the size of the job.
// Afterwards hosts, process_count and the fields that describe the allocation are final.
void choose_hosts(Options& options, const Environment& environment, const FileReader& read,
                  const CommandRunner& run);

}  // namespace hvd::launcher
