#include "launcher/plan/allocation.h"
#include "launcher/plan/hostfile.h"

namespace hvd::launcher {
namespace {

// Torque writes a line such as node1-gpu0 for each GPU, and an empty file for none.
std::vector<Host> read_gpu_file(const std::string& path, const FileReader& read) {
  HostList hosts;
  for_each_line(read(path, kMaxHostfileBytes), path, [&](std::string_view line, int /*number*/) {
    hosts.add(line.substr(0, line.rfind("-gpu")));
  });
  return hosts.hosts();
}

std::vector<Host> hosts_with_gpus(const Environment& environment, const FileReader& read) {
  const auto path = environment.text("PBS_GPUFILE");
  if (!path) return {};
  const FileReader read_if_there = [&](const std::string& file, std::size_t max_bytes) {
    try {
      return read(file, max_bytes);
    } catch (const Error&) {
      return std::string();  // Torque sets the variable even if it wrote no file.
    }
  };
  return read_gpu_file(*path, read_if_there);
}

}  // namespace

std::optional<Allocation> find_pbs_allocation(const Environment& environment,
                                              const FileReader& read) {
  const auto node_file = environment.text("PBS_NODEFILE");
  if (!node_file) return std::nullopt;
  std::vector<Host> hosts = hosts_with_gpus(environment, read);
  if (!hosts.empty()) return Allocation{Scheduler::kPbs, hosts};

  hosts = read_hostfile(*node_file, read).hosts;
  if (const int here = count_devices(environment, "CUDA_VISIBLE_DEVICES")) give_each(hosts, here);
  return Allocation{Scheduler::kPbs, hosts};
}

}  // namespace hvd::launcher
