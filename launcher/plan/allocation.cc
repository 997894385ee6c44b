#include "launcher/plan/allocation.h"

#include <fmt/core.h>

#include <algorithm>

#include "common/variables.h"
#include "launcher/plan/hostfile.h"

namespace hvd::launcher {

void give_each(std::vector<Host>& hosts, int slots) {
  for (Host& host : hosts) host.slots = slots;
}

void scale_slots_to(std::vector<Host>& hosts, int total) {
  const std::int64_t before = total_slots(hosts);
  if (before == 0 || before >= total) return;
  for (Host& host : hosts) host.slots = static_cast<int>(std::int64_t{total} * host.slots / before);
  const std::int64_t left_over = total - total_slots(hosts);
  for (std::int64_t index = 0; index < left_over; ++index) ++hosts[index].slots;
}

int count_devices(const Environment& environment, std::string_view variable) {
  // CUDA stops at the first item that is no device, so -1 and NoDevFiles both mean none.
  const auto is_device = [](const std::string& item) {
    return parse_integer(item).value_or(-1) >= 0 || item.starts_with("GPU-") ||
           item.starts_with("MIG-");
  };
  const std::vector<std::string> items = split_list(environment.text(variable).value_or(""));
  return static_cast<int>(std::ranges::find_if_not(items, is_device) - items.begin());
}

namespace {

// Try Slurm first, since its wrappers for PBS and LSF also set their variables.
Allocation find_allocation(const Environment& environment, const FileReader& read,
                           const CommandRunner& run) {
  if (auto slurm = find_slurm_allocation(environment, run)) return *slurm;
  if (auto pbs = find_pbs_allocation(environment, read)) return *pbs;
  if (auto lsf = find_lsf_allocation(environment, read, run)) return *lsf;
  return find_grid_engine_allocation(environment, read).value_or(Allocation{});
}

// A container inherits a job's variables but not its files, so a bad allocation is ignored if the
// options suffice.
Allocation usable_allocation(Options& options, const Environment& environment,
                             const FileReader& read, const CommandRunner& run) {
  try {
    return find_allocation(environment, read, run);
  } catch (const Error& error) {
    if (!options.hosts.empty()) return {};
    const std::string problem = fmt::format("cannot use the allocation: {}", error.what());
    if (options.process_count == 0) throw input_error(problem);
    options.warnings.push_back(problem + "; every rank runs on this host");
    return {};
  }
}

void warn_of_copies(Options& options, const Environment& environment) {
  const auto tasks = parse_integer(environment.text("SLURM_STEP_NUM_TASKS").value_or(""));
  if (tasks > 1 && environment.text("SLURM_PROCID") == "0") {
    options.warnings.push_back(
        fmt::format("srun started {} copies of horovodrun, and each runs a job of its own. For "
                    "one job, drop either srun or horovodrun",
                    *tasks));
  }
}

int default_process_count(const Options& options) {
  const std::int64_t slots = total_slots(options.hosts);
  if (options.mode == Mode::kCheckHosts || options.mode == Mode::kPrintAddress) {
    return static_cast<int>(std::clamp<std::int64_t>(slots, 1, kMaxRanks));
  }
  if (options.scheduler == Scheduler::kNone) {
    throw input_error("-np is required, before the command: horovodrun -np 4 python train.py");
  }
  if (slots <= kMaxRanks) return static_cast<int>(slots);
  throw input_error(fmt::format(
      "the hosts have {} slots, more than the limit of {} ranks; give -np", slots, kMaxRanks));
}

void check_stdin_rank(const Options& options) {
  const ElasticOptions& elastic = options.elastic;
  const int most = elastic.is_on() ? elastic.max_count.value_or(kMaxRanks) : kMaxRanks;
  const int count = std::min(options.process_count, most);
  if (options.stdin_rank < std::max(count, 1)) return;
  throw input_error(fmt::format("--stdin {} names no rank: the last that the job starts with is {}",
                                options.stdin_rank, count - 1));
}

}  // namespace

void choose_hosts(Options& options, const Environment& environment, const FileReader& read,
                  const CommandRunner& run) {
  if (!options.hostfile.empty()) {
    const Hostfile file = read_hostfile(options.hostfile, read);
    options.hosts = file.hosts;
    options.warnings.insert(options.warnings.end(), file.warnings.begin(), file.warnings.end());
  }
  const Allocation allocation = usable_allocation(options, environment, read, run);
  options.scheduler = allocation.scheduler;
  options.allocated_hosts = allocation.hosts;
  options.srun_options = allocation.srun_options;
  options.warnings.insert(options.warnings.end(), allocation.warnings.begin(),
                          allocation.warnings.end());
  if (options.hosts.empty()) {
    if (allocation.scheduler == Scheduler::kSlurmTask) warn_of_copies(options, environment);
    options.hosts = allocation.hosts;
    scale_slots_to(options.hosts, options.process_count);
  }
  if (options.process_count == 0) options.process_count = default_process_count(options);
  check_stdin_rank(options);
  if (!options.elastic.discovery_script.empty()) options.hosts.clear();
}

}  // namespace hvd::launcher
