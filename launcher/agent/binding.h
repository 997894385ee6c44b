// Which CPUs each rank of a machine runs on.
#pragma once

#include <vector>

#include "launcher/plan/options.h"

namespace hvd::launcher {

using Cpus = std::vector<int>;       // Hardware threads, by the kernel's numbers.
using Cores = std::vector<Cpus>;     // Neighbours follow each other.
using Machine = std::vector<Cores>;  // By NUMA node.

// What lies within this process's affinity mask. It takes hwloc some milliseconds.
Machine survey_machine();

// One set for each rank. Two ranks share a core only if cores are too few, and a CPU only if those
// are. With kNuma, no rank has part of one node and part of another. With kNone, all are empty.
std::vector<Cpus> divide_machine(const Machine& machine, Binding binding, int rank_count);

}  // namespace hvd::launcher
