// Decides which CPUs each rank of a machine is bound to.
#pragma once

#include <vector>

#include "launcher/plan/options.h"

namespace hvd::launcher {

using Cpus = std::vector<int>;       // Hardware threads, by the kernel's numbers.
using Cores = std::vector<Cpus>;     // Neighbouring cores are adjacent.
using Machine = std::vector<Cores>;  // By NUMA node.

// The CPUs in this process's affinity mask. This takes hwloc a few milliseconds.
Machine read_topology();

// Returns a set of CPUs for each rank, or empty sets for kNone. Ranks share a core only if there
// are too few cores, and a CPU only if there are too few CPUs. With kNuma, no rank spans two nodes.
std::vector<Cpus> divide_machine(const Machine& machine, Binding binding, int rank_count);

}  // namespace hvd::launcher
