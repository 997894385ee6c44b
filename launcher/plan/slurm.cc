#include <fmt/core.h>

#include <algorithm>
#include <map>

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

std::string job_id(const Environment& environment) {
  return environment.text("SLURM_JOB_ID").value_or(environment.text("SLURM_JOBID").value_or(""));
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

// From 23.11, Slurm has only the second variable, which reads "cpu=4,gres/gpu:a100=2".
int gpus_per_task(const Environment& environment) {
  if (const int count = gpus_in(environment, "SLURM_GPUS_PER_TASK")) return count;
  return read_variable(environment, "SLURM_TRES_PER_TASK", [](std::string_view text) {
    int total = 0;
    for (const std::string& item : split_list(text)) {
      const std::string_view name = std::string_view(item).substr(0, item.find_first_of(":="));
      if (name == "gres/gpu" || item.starts_with("gres:gpu:")) total += parse_gpus(item);
      total = std::min(total, kMaxRanks);
    }
    return total;
  });
}

// Counts the GPUs in "gpu:a100:2(IDX:0,3),gpu:v100:1(IDX:1),nvme(CNT:8)".
int count_gpus_in_gres(std::string_view text) {
  std::size_t total = 0;
  for (std::string_view item : split_at(text, ')')) {
    if (item.starts_with(',')) item.remove_prefix(1);
    if (!item.starts_with("gpu:") && !item.starts_with("gpu(")) continue;
    const std::string_view list = item.substr(item.rfind(':') + 1);
    total += item.find("(IDX:") == std::string_view::npos
                 ? parse_slots(list, 0)
                 : expand_ranges(fmt::format("[{}]", list)).size();
  }
  return static_cast<int>(std::min<std::size_t>(total, kMaxRanks));
}

// Returns the job's GPUs by node. No variable says how Slurm has spread them, and after salloc
// --gres none mentions them at all.
std::map<std::string, int> ask_for_gpus(const std::string& job, const CommandRunner& run) {
  const std::string text = run({"scontrol", "--details", "show", "job", job});
  std::map<std::string, int> gpus;
  // The answer also covers the other parts of a heterogeneous job, or the other tasks of an array.
  bool is_own_job = false;
  for (const std::string_view line : split_at(text, '\n')) {
    const std::vector<std::string_view> words = split_words(line);
    if (line.starts_with("JobId=")) is_own_job = words[0] == "JobId=" + job;
    if (!is_own_job || words.size() < 4 || !words[0].starts_with("Nodes=") ||
        !words[1].starts_with("CPU_IDs=") || !words[3].starts_with("GRES=")) {
      continue;
    }
    const int count = count_gpus_in_gres(words[3].substr(words[3].find('=') + 1));
    for (const Host& node : parse_host_list(words[0].substr(words[0].find('=') + 1))) {
      gpus.emplace(node.name, count);
    }
  }
  return gpus;
}

// Gives each host its GPUs as the request implies them, and 0 if there are none. Before, the slots
// must be the tasks.
std::vector<Host> requested_gpus(const Environment& environment, std::vector<Host> hosts) {
  if (const int per_node = gpus_in(environment, "SLURM_GPUS_PER_NODE")) {
    give_each(hosts, per_node);
  } else if (const std::int64_t per_task = gpus_per_task(environment)) {
    for (Host& host : hosts) {
      host.slots = static_cast<int>(std::min<std::int64_t>(host.slots * per_task, kMaxRanks));
    }
  } else if (const int total = gpus_in(environment, "SLURM_GPUS")) {
    give_each(hosts, 1);
    scale_slots_to(hosts, total);
  } else {
    // --gres requests the same number on every node.
    give_each(hosts, gpus_on_this_node(environment, "SLURM_JOB_GPUS"));
  }
  return hosts;
}

// Whether the request leaves it to Slurm how many GPUs each node gives.
bool may_be_uneven(const Environment& environment) {
  return gpus_per_task(environment) > 0 || gpus_in(environment, "SLURM_GPUS") > 0;
}

// Gives each host the GPUs that the job has there. If scontrol cannot say, as in a container, the
// request must.
std::vector<Host> allocated_gpus(const Environment& environment, std::vector<Host> requested,
                                 const CommandRunner& run, Words& warnings) {
  // A batch script on one node is told, and need not wait for the controller.
  if (requested.size() == 1 && requested[0].name == environment.text("SLURMD_NODENAME") &&
      environment.text("SLURM_GPUS_ON_NODE")) {
    return requested;
  }
  try {
    const std::map<std::string, int> gpus = ask_for_gpus(job_id(environment), run);
    std::vector<Host> hosts = requested;
    for (Host& host : hosts) {
      if (!gpus.contains(host.name)) throw input_error("scontrol does not list " + host.name);
      host.slots = gpus.at(host.name);
    }
    return hosts;
  } catch (const Error& error) {
    if (requested.size() > 1 && may_be_uneven(environment)) {
      warnings.push_back(
          fmt::format("guessing how Slurm has spread the GPUs, since scontrol does not say: {}. If "
                      "the job fails, ask for --gpus-per-node",
                      error.what()));
    }
    return requested;
  }
}

std::vector<Host> list_nodes(const Environment& environment) {
  std::vector<Host> hosts = read_variable(environment, "SLURM_JOB_NODELIST", parse_host_list);
  return hosts.empty() ? read_variable(environment, "SLURM_NODELIST", parse_host_list) : hosts;
}

// Adds the nodes of a job, or of one part of a heterogeneous job, to `allocation`.
void add_nodes(const Environment& environment, const Words& srun_options, const CommandRunner& run,
               Allocation& allocation) {
  std::vector<Host> hosts = list_nodes(environment);
  count_tasks(environment, hosts);
  const std::vector<Host> requested = requested_gpus(environment, hosts);
  const std::vector<Host> allocated =
      allocated_gpus(environment, requested, run, allocation.warnings);
  // With --exclusive, a job has more GPUs than it asked for.
  const bool is_request_met = std::ranges::equal(requested, allocated, [](auto& asked, auto& got) {
    return asked.slots > 0 && asked.slots <= got.slots;
  });
  if (total_slots(allocated) > 0) hosts = is_request_met ? requested : allocated;
  for (std::size_t index = 0; index < hosts.size(); ++index) {
    if (hosts[index].slots == 0) continue;
    const auto [entry, is_new] = allocation.srun_options.emplace(hosts[index].name, srun_options);
    if (!is_new) {
      throw input_error(
          fmt::format("{} is in two parts of the heterogeneous job, and one step cannot use both",
                      entry->first));
    }
    // A step would inherit the request, which is then for all nodes, or for only one task.
    if (may_be_uneven(environment)) {
      entry->second.push_back(fmt::format("--gres=gpu:{}", allocated[index].slots));
    }
    allocation.hosts.push_back(hosts[index]);
  }
}

// The variables of one part of a heterogeneous job, under the names that a plain job has.
Environment part_of(const Environment& environment, std::size_t part) {
  const std::string suffix = fmt::format("_HET_GROUP_{}", part);
  Environment own;
  for (const auto& [name, value] : environment.variables()) {
    if (name.ends_with(suffix)) own.set(name.substr(0, name.size() - suffix.size()), value);
  }
  return own;
}

// Empty for a plain job. One that a heterogeneous job has submitted inherits that job's variables.
std::vector<Environment> own_parts(const Environment& environment) {
  std::vector<Environment> parts;
  while (!list_nodes(part_of(environment, parts.size())).empty()) {
    parts.push_back(part_of(environment, parts.size()));
  }
  if (std::ranges::count(parts, job_id(environment), job_id) == 0) parts.clear();
  return parts;
}

int slots_of_task(const Environment& environment) {
  if (const int gpus = gpus_per_task(environment)) return gpus;
  return std::max(1, gpus_on_this_node(environment, "SLURM_STEP_GPUS"));
}

}  // namespace

std::optional<Allocation> find_slurm_allocation(const Environment& environment,
                                                const CommandRunner& run) {
  if (job_id(environment).empty()) return std::nullopt;
  const std::vector<Environment> parts = own_parts(environment);
  // An SSH login that Slurm has adopted into a job has its id, but not its nodes.
  if (parts.empty() && list_nodes(environment).empty()) return std::nullopt;
  if (is_task(environment)) {  // Slurm's name for the node may not resolve.
    return Allocation{.scheduler = Scheduler::kSlurmTask,
                      .hosts = {{.name = "localhost", .slots = slots_of_task(environment)}}};
  }
  Allocation allocation{Scheduler::kSlurmJob};
  if (parts.empty()) add_nodes(environment, {}, run, allocation);
  for (std::size_t part = 0; part < parts.size(); ++part) {
    add_nodes(parts[part], {fmt::format("--het-group={}", part)}, run, allocation);
  }
  if (allocation.hosts.empty()) throw input_error("SLURM_TASKS_PER_NODE gives no node a task");
  return allocation;
}

}  // namespace hvd::launcher
