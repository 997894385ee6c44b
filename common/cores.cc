#include "common/cores.h"

#include <sched.h>

#include <algorithm>
#include <fstream>
#include <iterator>
#include <sstream>

#include "common/environment.h"

namespace hvd {
namespace {

// The kernel rejects a mask that is smaller than its own, which holds up to 8,192 CPUs.
constexpr std::size_t kMaskCount = 8192 / CPU_SETSIZE;

struct Hierarchy {
  std::string mounted_group;  // The group that appears at the mount point.
  std::string mount_point;
  bool is_v2;
};

std::vector<std::string> words_of(std::istream&& stream) {
  return {std::istream_iterator<std::string>(stream), std::istream_iterator<std::string>()};
}

bool lists_cpu(const std::string& controllers) {
  return ("," + controllers + ",").find(",cpu,") != std::string::npos;
}

std::vector<Hierarchy> cpu_hierarchies(const std::string& root) {
  std::vector<Hierarchy> hierarchies;
  std::ifstream mounts(root + "/proc/self/mountinfo");
  for (std::string line; std::getline(mounts, line);) {
    // id parent device root mount-point options [tags] - type source super-options
    const auto words = words_of(std::istringstream(line));
    if (words.size() < 10) continue;
    const std::string& type = words[words.size() - 3];
    if (type == "cgroup2" || (type == "cgroup" && lists_cpu(words.back()))) {
      hierarchies.push_back({words[3], root + words[4], type == "cgroup2"});
    }
  }
  return hierarchies;
}

// This process's group, relative to the hierarchy's mount point.
std::string own_group(const std::string& root, const Hierarchy& hierarchy) {
  std::ifstream groups(root + "/proc/self/cgroup");
  for (std::string id, controllers, path; std::getline(groups, id, ':') &&
                                          std::getline(groups, controllers, ':') &&
                                          std::getline(groups, path);) {
    if (hierarchy.is_v2 ? id != "0" : !lists_cpu(controllers)) continue;
    if (hierarchy.mounted_group == "/") return path;
    if (path.starts_with(hierarchy.mounted_group)) {
      return path.substr(hierarchy.mounted_group.size());
    }
  }
  return "";
}

std::optional<int> quota_of(const std::string& folder, bool is_v2) {
  auto words = words_of(std::ifstream(folder + (is_v2 ? "/cpu.max" : "/cpu.cfs_quota_us")));
  if (!is_v2) {
    const auto period = words_of(std::ifstream(folder + "/cpu.cfs_period_us"));
    words.insert(words.end(), period.begin(), period.end());
  }
  if (words.size() != 2) return std::nullopt;
  const std::int64_t quota = parse_integer(words[0]).value_or(0);
  const std::int64_t period = parse_integer(words[1]).value_or(0);
  if (quota <= 0 || period <= 0) return std::nullopt;
  return static_cast<int>(std::clamp<std::int64_t>(quota / period, 1, kMaskCount * CPU_SETSIZE));
}

}  // namespace

std::vector<int> allowed_cpus() {
  std::vector<cpu_set_t> mask(kMaskCount);
  const std::size_t bytes = mask.size() * sizeof(cpu_set_t);
  if (::sched_getaffinity(0, bytes, mask.data()) != 0) return {0};
  std::vector<int> cpus;
  for (std::size_t cpu = 0; cpu < bytes * 8; ++cpu) {
    if (CPU_ISSET_S(cpu, bytes, mask.data())) cpus.push_back(static_cast<int>(cpu));
  }
  return cpus;
}

void move_away_from(const std::vector<int>& cpus) {
  std::vector<cpu_set_t> mask(kMaskCount);
  const std::size_t bytes = mask.size() * sizeof(cpu_set_t);
  if (::sched_getaffinity(0, bytes, mask.data()) != 0) return;
  std::vector<cpu_set_t> elsewhere = mask;
  for (const int cpu : cpus) CPU_CLR_S(cpu, bytes, elsewhere.data());
  // The kernel has moved the thread when this returns. It refuses an empty mask.
  if (::sched_setaffinity(0, bytes, elsewhere.data()) == 0) {
    ::sched_setaffinity(0, bytes, mask.data());
  }
}

std::optional<int> cgroup_core_quota(const std::string& root) {
  std::optional<int> tightest;
  for (const Hierarchy& hierarchy : cpu_hierarchies(root)) {
    // The quota of every ancestor group applies too.
    for (std::string group = own_group(root, hierarchy);; group.erase(group.rfind('/'))) {
      if (const auto quota = quota_of(hierarchy.mount_point + group, hierarchy.is_v2)) {
        tightest = std::min(*quota, tightest.value_or(*quota));
      }
      if (group.find('/') == std::string::npos) break;
    }
  }
  return tightest;
}

int usable_cores() {
  const int allowed = static_cast<int>(allowed_cpus().size());
  return std::min(allowed, cgroup_core_quota().value_or(allowed));
}

}  // namespace hvd
