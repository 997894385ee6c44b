// Finds the CPU cores that this process may use.
#pragma once

#include <optional>
#include <string>
#include <vector>

namespace hvd {

// The ids in the calling thread's affinity mask, ascending.
std::vector<int> allowed_cpus();

// Moves the calling thread to a CPU of its mask that is not among `cpus`, if there is one. The mask
// is the same afterwards.
void move_away_from(const std::vector<int>& cpus);

// The tightest CPU quota (cgroup v1 or v2) over this process, in cores, rounded down but at
// least 1. Tests pass a `root` that stands in for "/".
std::optional<int> cgroup_core_quota(const std::string& root = "");

// The number of allowed CPUs, or the cgroup's quota if that is smaller.
int usable_cores();

}  // namespace hvd
