#include <fmt/core.h>

#include <algorithm>

#include "common/variables.h"
#include "launcher/plan/allocation.h"
#include "launcher/plan/hosts.h"

namespace hvd::launcher {
namespace {

// Slurm numbers its batch, extern and interactive steps from here.
constexpr std::int64_t kFirstSpecialStep = 0xfffffff0;

// Reads a variable with `parse`, and names it in any error.
template <typename Parser>
auto read_variable(const Environment& environment, std::string_view name, Parser parse) {
  const auto value = environment.text(name);
  try {
    return value ? parse(*value) : decltype(parse(*value)){};
  } catch (const Error& error) {
    throw input_error(fmt::format("{}: {}", name, error.what()));
  }
}

// "2(x3),1" is 2, 2, 2 and 1.
std::vector<int> parse_counts(std::string_view text) {
  std::vector<int> counts;
  for (const std::string_view item : split_at(text, ',')) {
    const std::size_t open = item.ends_with(')') ? item.find("(x") : std::string_view::npos;
    const int repeats = open == std::string_view::npos
                            ? 1
                            : parse_slots(item.substr(open + 2, item.size() - open - 3));
    if (std::ssize(counts) + repeats > kMaxHosts) {
      throw input_error(fmt::format("it counts more than the limit of {} hosts", kMaxHosts));
    }
    counts.insert(counts.end(), repeats, parse_slots(item.substr(0, open), 0));
  }
  return counts;
}

// "4", "a100:4" or "a100:2,v100:2".
int parse_gpus(std::string_view text) {
  int total = 0;
  for (const std::string_view item : split_at(text, ',')) {
    const int count = parse_slots(item.substr(item.find_last_of(":=") + 1), 0);
    total = std::min(total + count, kMaxRanks);
  }
  return total;
}

int gpus_in(const Environment& environment, std::string_view name) {
  return read_variable(environment, name, parse_gpus);
}

// Before 21.08, Slurm gives only the GPUs' indices.
int gpus_on_this_node(const Environment& environment, std::string_view indices) {
  const int count = gpus_in(environment, "SLURM_GPUS_ON_NODE");
  return count > 0 ? count : count_devices(environment, indices);
}

// A shell from `srun --pty` or salloc is not a task: it owns the whole job, like a batch script.
bool is_task(const Environment& environment) {
  // Under another horovodrun, only the older variable may still be set.
  const auto step = parse_integer(
      environment.text("SLURM_STEP_ID").value_or(environment.text("SLURM_STEPID").value_or("")));
  return step && *step >= 0 && *step < kFirstSpecialStep && !environment.text("SLURM_PTY_PORT");
}

void count_tasks(const Environment& environment, std::vector<Host>& hosts) {
  const std::vector<int> counts = read_variable(environment, "SLURM_TASKS_PER_NODE", parse_counts);
  // In a step that has fewer nodes than the job, the counts describe only the step.
  if (counts.size() != hosts.size()) {
    const auto asked = environment.integer("SLURM_NTASKS_PER_NODE", 1, kMaxRanks);
    give_each(hosts, static_cast<int>(asked.value_or(1)));
    return;
  }
  for (std::size_t index = 0; index < hosts.size(); ++index) hosts[index].slots = counts[index];
}

// --gpus gives a total for the job, and Slurm reveals only this node's share of it.
void share_gpus(const Environment& environment, int total, std::vector<Host>& hosts) {
  const int own = gpus_on_this_node(environment, "SLURM_JOB_GPUS");
  const auto self =
      std::ranges::find(hosts, environment.text("SLURMD_NODENAME").value_or(""), &Host::name);
  if (own == 0 || self == hosts.end() || total - own < std::ssize(hosts) - 1) {
    share_evenly(hosts, total);
    return;
  }
  const auto position = self - hosts.begin();
  const Host this_host{.name = self->name, .slots = own};
  hosts.erase(self);
  share_evenly(hosts, total - own);
  hosts.insert(hosts.begin() + position, this_host);
}

void count_gpus(const Environment& environment, std::vector<Host>& hosts) {
  if (const int per_node = gpus_in(environment, "SLURM_GPUS_PER_NODE")) {
    give_each(hosts, per_node);
  } else if (const std::int64_t per_task = gpus_in(environment, "SLURM_GPUS_PER_TASK")) {
    for (Host& host : hosts) {
      host.slots = static_cast<int>(std::min<std::int64_t>(host.slots * per_task, kMaxRanks));
    }
  } else if (const int total = gpus_in(environment, "SLURM_GPUS")) {
    share_gpus(environment, total, hosts);
  } else if (const int here = gpus_on_this_node(environment, "SLURM_JOB_GPUS")) {
    give_each(hosts, here);  // --gres requests the same number on every node.
  }
}

int slots_of_task(const Environment& environment) {
  if (const int gpus = gpus_in(environment, "SLURM_GPUS_PER_TASK")) return gpus;
  return std::max(1, gpus_on_this_node(environment, "SLURM_STEP_GPUS"));
}

}  // namespace

std::optional<Allocation> find_slurm_allocation(const Environment& environment) {
  if (!environment.text("SLURM_JOB_ID") && !environment.text("SLURM_JOBID")) return std::nullopt;
  std::vector<Host> hosts = read_variable(environment, "SLURM_JOB_NODELIST", parse_host_list);
  if (hosts.empty()) hosts = read_variable(environment, "SLURM_NODELIST", parse_host_list);
  // For example, in an SSH login that Slurm adopted into a job.
  if (hosts.empty()) return std::nullopt;
  count_tasks(environment, hosts);
  count_gpus(environment, hosts);
  std::erase_if(hosts, [](const Host& host) { return host.slots == 0; });
  if (hosts.empty()) throw input_error("SLURM_TASKS_PER_NODE gives no node a task");
  if (!is_task(environment)) return Allocation{Scheduler::kSlurmJob, hosts};
  return Allocation{Scheduler::kSlurmTask, hosts, slots_of_task(environment)};
}

}  // namespace hvd::launcher
