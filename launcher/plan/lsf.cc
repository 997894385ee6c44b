#include <fmt/core.h>

#include <algorithm>

#include "launcher/plan/allocation.h"
#include "launcher/plan/hostfile.h"

namespace hvd::launcher {
namespace {

// Parses "h1 2 h2 2" if `has_counts`, and otherwise "h1 h1 h2 h2".
std::vector<Host> parse_names(std::string_view variable, std::string_view text, bool has_counts) {
  const std::vector<std::string_view> words = split_words(text);
  HostList hosts;
  try {
    if (has_counts && words.size() % 2 != 0) throw input_error("a host lacks its count of slots");
    for (std::size_t index = 0; index < words.size(); index += has_counts ? 2 : 1) {
      hosts.add(words[index], has_counts ? parse_slots(words[index + 1]) : 1);
    }
  } catch (const Error& error) {
    throw input_error(fmt::format("{}: {}", variable, error.what()));
  }
  return hosts.hosts();
}

std::vector<Host> listed_hosts(const Environment& environment, const FileReader& read) {
  if (const auto pairs = environment.text("LSB_MCPU_HOSTS")) {
    return parse_names("LSB_MCPU_HOSTS", *pairs, /*has_counts=*/true);
  }
  if (const auto path = environment.text("LSB_DJOB_HOSTFILE")) {
    return read_hostfile(*path, read).hosts;
  }
  return parse_names("LSB_HOSTS", environment.text("LSB_HOSTS").value_or(""), /*has_counts=*/false);
}

// CSM gives a job whole nodes, and all have the same GPUs. Returns 0 if CSM does not say how many.
int count_gpus_by_csm(const Host& host, const CommandRunner& run) try {
  const std::string text = run({"/opt/ibm/csm/bin/csm_node_attributes_query", "-n", host.name});
  const std::vector<std::string_view> words = split_words(text);
  const auto label = std::ranges::find(words, "discovered_gpus:");
  return words.end() - label < 2 ? 0 : parse_slots(label[1], 0);
} catch (const Error&) {
  return 0;
}

}  // namespace

std::vector<Host> lsf_cores(const Environment& environment, const FileReader& read) {
  std::vector<Host> hosts = listed_hosts(environment, read);
  // Under IBM's CSM the script runs on a launch node, which is listed first and takes no ranks.
  if (environment.text("CSM_ALLOCATION_ID") && hosts.size() > 1 && hosts[0].slots == 1) {
    hosts.erase(hosts.begin());
  }
  return hosts;
}

std::optional<Allocation> find_lsf_allocation(const Environment& environment,
                                              const FileReader& read, const CommandRunner& run) {
  if (!environment.text("LSB_JOBID")) return std::nullopt;
  std::vector<Host> hosts = lsf_cores(environment, read);
  if (hosts.empty()) return std::nullopt;
  if (const int here = count_devices(environment, "CUDA_VISIBLE_DEVICES")) {
    give_each(hosts, here);
  } else if (environment.text("CSM_ALLOCATION_ID")) {
    // Here LSF's slots are all the cores of a node, and say nothing about the number of tasks.
    give_each(hosts, std::max(1, count_gpus_by_csm(hosts.front(), run)));
  }
  return Allocation{Scheduler::kLsf, hosts};
}

}  // namespace hvd::launcher
