#include "launcher/plan/program.h"

#include <algorithm>
#include <array>
#include <utility>

#include "common/variables.h"

namespace hvd::launcher {
namespace {

constexpr auto kHostPrefixes = std::to_array<std::string_view>(
    {"OLDPWD", "_HOROVOD_SECRET_KEY", "SLURM_TOPOLOGY_ADDR", "SGE_HGR_"});
constexpr auto kHostNames = std::to_array<std::string_view>(
    {"HOSTNAME", "SSH_AUTH_SOCK", "ROCR_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL", "ZE_AFFINITY_MASK",
     "SLURMD_NODENAME", "SLURM_CPUS_ON_NODE", "SLURM_GPUS_ON_NODE", "SLURM_JOB_GPUS",
     "SLURM_STEP_GPUS", "SLURM_TASK_PID", "PBS_NODENUM", "PBS_TASKNUM", "PBS_VNODENUM",
     "SGE_BINDING", "SGE_GPU", "SGE_JOB_SPOOL_DIR"});

// If OpenMP binds threads, each process puts its first thread on the first CPU of its mask.
bool openmp_binds(const Environment& environment) {
  if (const auto policy = environment.text("OMP_PROC_BIND")) return to_lower(*policy) != "false";
  return environment.text("OMP_PLACES").has_value();
}

void set_all(Environment& environment, const Environment::Variables& values) {
  for (const auto& [name, value] : values) environment.set(name, value);
}

void set_default(Environment& environment, std::string_view name, std::string value) {
  if (!environment.text(name)) environment.set(name, std::move(value));
}

// Otherwise every rank starts a thread per core, and they slow each other down.
void limit_threads(Environment& environment, int share) {
  constexpr std::string_view kThreads = "OMP_NUM_THREADS";
  // PBS sets both variables, to all of the job's CPUs on the node unless it asks for ompthreads.
  const auto threads = environment.text(kThreads);
  const bool is_from_pbs = environment.text("PBS_JOBID") && threads == environment.text("NCPUS");
  if (!threads || (is_from_pbs && parse_integer(*threads) > share)) {
    environment.set(kThreads, std::to_string(share));
  }
}

}  // namespace

Environment user_environment(const Options& options, Environment inherited) {
  set_all(inherited, options.exported);
  set_all(inherited, options.assigned);
  return inherited;
}

Program plan_program(const Options& options, const Environment& inherited, std::string directory,
                     const ServerContact& server) {
  Environment environment = user_environment(options, inherited);
  environment.set(variables::kSize, std::to_string(options.process_count));
  environment.unset(variables::kWorker);  // A rank of an elastic job may start a job of its own.
  environment.set(variables::kRendezvousAddress, server.address);
  environment.set(variables::kRendezvousPort, std::to_string(server.port));
  environment.set(variables::kSecret, server.secret);
  environment.set("HOROVOD_CONTROLLER", "gloo");
  environment.set("HOROVOD_CPU_OPERATIONS", "gloo");
  if (!server.interface.empty()) {
    set_default(environment, variables::kInterfaces, server.interface);
    set_default(environment, "NCCL_SOCKET_IFNAME", server.interface);
  } else if (const auto named = environment.text(variables::kInterfaces)) {
    set_default(environment, "NCCL_SOCKET_IFNAME", *named);
  }
  // Unbound ranks have the same mask, so OpenMP would put all of them on the same core.
  if (options.binding == Binding::kNone && openmp_binds(environment)) {
    environment.set("OMP_PROC_BIND", "false");
  }
  environment.set("PYTHONUNBUFFERED", "1");  // Output goes to a pipe, which Python would buffer.
  return {.command = options.command,
          .directory = std::move(directory),
          .variables = environment.variables(),
          .assigned = options.assigned};
}

bool stays_on_its_host(std::string_view name) {
  return name.find("CUDA_VISIBLE_DEVICES") != std::string_view::npos ||
         std::ranges::count(kHostNames, name) > 0 ||
         std::ranges::any_of(kHostPrefixes,
                             [name](std::string_view prefix) { return name.starts_with(prefix); });
}

Program for_another_host(Program program) {
  std::erase_if(program.variables, [&](const auto& variable) {
    return stays_on_its_host(variable.first) && !program.assigned.contains(variable.first);
  });
  program.is_remote = true;
  return program;
}

Program on_this_host(Program program, const Environment& own) {
  if (program.is_remote) program.variables.insert(own.variables().begin(), own.variables().end());
  return program;
}

Binding choose_binding(const Options& options, const Environment& environment) {
  return options.binding.value_or(openmp_binds(environment) ? Binding::kCore : Binding::kNone);
}

Environment rank_environment(const Program& program, const HostLayout& host, const Placement& place,
                             int cores) {
  const int local_size = static_cast<int>(host.ranks.size());
  Environment environment(program.variables);
  environment.set(variables::kHostname, host.name);
  environment.set(variables::kRank, std::to_string(place.rank));
  environment.set(variables::kLocalRank, std::to_string(place.local_rank));
  environment.set("HOROVOD_LOCAL_SIZE", std::to_string(local_size));
  environment.set("HOROVOD_CROSS_RANK", std::to_string(place.cross_rank));
  environment.set("HOROVOD_CROSS_SIZE", std::to_string(place.cross_size));
  limit_threads(environment, std::max(1, cores / local_size));
  set_all(environment, program.assigned);
  return environment;
}

namespace {

constexpr std::string_view kAddress = "MASTER_ADDR";
constexpr std::string_view kPort = "MASTER_PORT";
constexpr auto kOfTheLayout = std::to_array<std::string_view>(
    {"RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK", "GROUP_WORLD_SIZE",
     "ROLE_NAME", "ROLE_RANK", "ROLE_WORLD_SIZE"});

bool is_wanted(const Environment& environment) {
  return environment.toggle(kTorchrunVariable).value_or(true);
}

bool names_only_its_own_host(std::string_view address) {
  return address == "localhost" || address == "::1" || address.starts_with("127.");
}

}  // namespace

bool has_torchrun_variables(const Options& options, const Environment& environment) {
  return is_wanted(environment) && !options.elastic.is_on();
}

void add_torchrun_place(Program& program, const Options& options, const TorchrunPlace& place) {
  Environment environment(std::move(program.variables));
  // Inside another job, the inherited address and port belong to that job.
  const bool is_nested = environment.text("RANK") && environment.text("WORLD_SIZE");
  const auto is_chosen = [&](std::string_view name) {
    return environment.text(name) && (!is_nested || options.exported.contains(std::string(name)));
  };
  if (!is_chosen(kAddress) || (!place.is_on_one_machine &&
                               names_only_its_own_host(environment.text(kAddress).value_or("")))) {
    environment.set(kAddress, place.master_address);
  }
  if (!is_chosen(kPort)) environment.set(kPort, std::to_string(place.master_port));
  environment.set("GROUP_RANK", std::to_string(place.host));
  environment.set("GROUP_WORLD_SIZE", std::to_string(place.host_count));
  program.variables = environment.variables();
}

void add_torchrun_rank(Environment& environment, const HostLayout& host, const Placement& place) {
  if (!is_wanted(environment)) return;
  // With an outer job's variables, PyTorch would look for torchrun's agent, and no rank would host
  // the store.
  Environment::Variables kept = environment.variables();
  std::erase_if(kept, [](const auto& each) { return each.first.starts_with("TORCHELASTIC_"); });
  environment = Environment(std::move(kept));
  if (environment.text(variables::kWorker)) {
    for (const std::string_view name : kOfTheLayout) environment.unset(name);
    return;
  }
  const std::string size = environment.text(variables::kSize).value_or("1");
  environment.set("RANK", std::to_string(place.rank));
  environment.set("WORLD_SIZE", size);
  environment.set("LOCAL_RANK", std::to_string(place.local_rank));
  environment.set("LOCAL_WORLD_SIZE", std::to_string(host.ranks.size()));
  environment.set("ROLE_NAME", "default");
  environment.set("ROLE_RANK", std::to_string(place.rank));
  environment.set("ROLE_WORLD_SIZE", size);
  // Lightning trusts the variables above only if this one is set. Otherwise it takes a batch job
  // for srun's, and makes every rank rank 0.
  environment.set("TORCHELASTIC_RUN_ID",
                  "horovodrun-" + environment.text(variables::kRendezvousPort).value_or(""));
  environment.set("TORCHELASTIC_RESTART_COUNT", "0");
  environment.set("TORCHELASTIC_MAX_RESTARTS", "0");
}

void add_container_variables(Environment& environment, const Program& program) {
  const std::string& path = program.command.front();
  const std::string name_of_program = path.substr(path.rfind('/') + 1);
  const bool is_apptainer = name_of_program == "apptainer" || name_of_program == "singularity";
  const Environment::Variables originals = environment.variables();
  for (const auto& [name, value] : originals) {
    const bool is_of_the_job = name.starts_with("HOROVOD_") || name.starts_with("PMI_") ||
                               name.starts_with("PMIX_") || name.starts_with("OMPI_") ||
                               name == kAddress || name == kPort || name == "PYTHONUNBUFFERED" ||
                               std::ranges::count(kOfTheLayout, name) > 0;
    // Apptainer evaluates these values with a shell, so it gets only those that a shell keeps.
    const bool is_passed =
        is_apptainer && is_of_the_job && value.find_first_of("$`\\\"") == std::string::npos;
    for (const std::string prefix : {"APPTAINERENV_", "SINGULARITYENV_"}) {
      if (name == variables::kSize) {
        environment.set(prefix + name, value);
      } else if (is_passed) {
        set_default(environment, prefix + name, value);
      }
    }
  }
}

}  // namespace hvd::launcher
