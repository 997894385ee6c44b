#include "runtime/bootstrap/foreign_launch.h"

#include <fmt/core.h>

#include <array>
#include <fstream>
#include <vector>

#include "common/error.h"
#include "common/variables.h"

namespace hvd {
namespace {

// Slurm numbers its batch, extern and interactive steps from here.
constexpr std::int64_t kFirstSpecialStep = 0xfffffff0;

// The variables by which a launcher tells a process its place.
struct Convention {
  std::string_view launcher;
  std::string_view mark;  // A variable that shows that this launcher has started the process.
  std::string_view rank;
  std::string_view size;
  std::string_view local_size;
  std::string_view host_count;
  Exchange exchange = Exchange::kNone;
  std::vector<std::string_view> identity;
};

// The innermost launchers come first. The last ones name no job, so their ranks must be told how to
// find each other. They are listed so that none of them trains alone unnoticed.
std::vector<Convention> conventions() {
  return {
      {.launcher = "torchrun",
       .mark = "TORCHELASTIC_RUN_ID",
       .rank = "RANK",
       .size = "WORLD_SIZE",
       .local_size = "LOCAL_WORLD_SIZE",
       .identity = {"TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT", "MASTER_ADDR",
                    "MASTER_PORT"}},
      {.launcher = "mpirun",
       .mark = "OMPI_COMM_WORLD_SIZE",
       .rank = "OMPI_COMM_WORLD_RANK",
       .size = "OMPI_COMM_WORLD_SIZE",
       .local_size = "OMPI_COMM_WORLD_LOCAL_SIZE",
       .exchange = Exchange::kOpenMpi,
       .identity = {"PMIX_NAMESPACE", "OMPI_MCA_orte_hnp_uri"}},
      // Hydra, the launcher of MPICH, Intel MPI and MVAPICH.
      {.launcher = "mpirun",
       .mark = "MPI_LOCALNRANKS",
       .rank = "PMI_RANK",
       .size = "PMI_SIZE",
       .local_size = "MPI_LOCALNRANKS",
       .exchange = Exchange::kPmi},
      // FLUX_JOB_ID is no identity, since each batch job numbers its own jobs from the start.
      {.launcher = "flux",
       .mark = "FLUX_TASK_RANK",
       .rank = "FLUX_TASK_RANK",
       .size = "FLUX_JOB_SIZE",
       .host_count = "FLUX_JOB_NNODES",
       .exchange = Exchange::kPmi,
       .identity = {"FLUX_JOB_ID_PATH"}},
      // A batch script has SLURM_PROCID too, but no step. On one node, the tasks per node are a
      // plain number.
      {.launcher = "srun",
       .mark = "SLURM_STEP_NUM_TASKS",
       .rank = "SLURM_PROCID",
       .size = "SLURM_STEP_NUM_TASKS",
       .local_size = "SLURM_STEP_TASKS_PER_NODE",
       .identity = {"SLURM_CLUSTER_NAME", "SLURM_JOB_ID", "SLURM_RESTART_COUNT", "SLURM_STEP_ID"}},
      {.launcher = "the mpiexec of Cray's PALS",
       .mark = "PALS_RANKID",
       .rank = "PALS_RANKID",
       .size = "PMI_SIZE",
       .local_size = "PALS_LOCAL_SIZE",
       .identity = {"PALS_APID"}},
      {.launcher = "jsrun",
       .mark = "JSM_NAMESPACE_RANK",
       .rank = "JSM_NAMESPACE_RANK",
       .size = "JSM_NAMESPACE_SIZE"},
      {.launcher = "mpirun_rsh",
       .mark = "MV2_COMM_WORLD_RANK",
       .rank = "MV2_COMM_WORLD_RANK",
       .size = "MV2_COMM_WORLD_SIZE"},
      {.launcher = "a launcher that sets PMI_RANK",
       .mark = "PMI_RANK",
       .rank = "PMI_RANK",
       .size = "PMI_SIZE"},
  };
}

// DeepSpeed, Kubeflow, Ray Train and many scripts set only these variables of torchrun.
Convention like_torchrun() {
  return {.launcher = "a launcher that sets RANK and WORLD_SIZE",
          .mark = "RANK",
          .rank = "RANK",
          .size = "WORLD_SIZE",
          .local_size = "LOCAL_WORLD_SIZE"};
}

// These give a rank, but no size.
constexpr auto kBareRanks = std::to_array<std::string_view>({"PMIX_RANK", "ALPS_APP_PE"});

// An interactive step runs one shell, whatever its number of tasks.
bool is_interactive_step(const Environment& environment) {
  const auto step = parse_integer(environment.text("SLURM_STEP_ID").value_or(""));
  return environment.text("SLURM_PTY_PORT") || !step || *step < 0 || *step >= kFirstSpecialStep;
}

int read_number(const Environment& environment, const Convention& convention, std::string_view name,
                int min, int max) {
  if (const auto number = environment.integer(name, min, max)) return static_cast<int>(*number);
  throw Error(
      ErrorKind::kInvalidArgument,
      fmt::format("{} is not set, though {} says that {} started this process. Keep both. {}", name,
                  convention.mark, convention.launcher, kAdviceToRunAlone));
}

// The start of the file that PALS_APINFO names. It is the same in versions 1 to 5.
struct PalsHeader {
  struct Table {
    std::size_t entry_size;
    std::size_t offset;
    int count;
  };
  int version;
  std::size_t total_size;
  Table network_profiles;
  Table commands;
  Table ranks;
};

// With PMIx, PALS sets no variable to the number of ranks.
Environment with_size_from_pals(Environment environment) {
  const auto path = environment.text("PALS_APINFO");
  if (!path || environment.text("PMI_SIZE")) return environment;
  PalsHeader header{};
  std::ifstream file(*path, std::ios::binary);
  if (!file.read(reinterpret_cast<char*>(&header), sizeof(header))) {
    throw Error(ErrorKind::kInvalidArgument,
                fmt::format("cannot read the number of ranks from PALS_APINFO={}. Make that file "
                            "visible to this process, or set PMI_SIZE to the number",
                            *path));
  }
  environment.set("PMI_SIZE", std::to_string(header.ranks.count));
  return environment;
}

ForeignLaunch read_launch(const Environment& environment, const Convention& convention) {
  ForeignLaunch launch{.launcher = convention.launcher, .exchange = convention.exchange};
  launch.size = read_number(environment, convention, convention.size, 1, kMaxRanks);
  launch.rank = read_number(environment, convention, convention.rank, 0, launch.size - 1);
  launch.is_on_one_host = environment.text(convention.local_size) == std::to_string(launch.size) ||
                          environment.text(convention.host_count) == "1";
  for (const std::string_view name : convention.identity) {
    if (const auto value = environment.text(name))
      launch.identity += fmt::format("{}={} ", name, *value);
  }
  return launch;
}

// Whether the variables are no launch: those of an interactive shell, or those that srun's plug-ins
// for MPI set beside its own.
bool is_left_by_srun(const Environment& environment, const Convention& convention) {
  const std::string step = fmt::format("{}.{}", environment.text("SLURM_JOB_ID").value_or(""),
                                       environment.text("SLURM_STEP_ID").value_or(""));
  if (convention.mark == "PALS_RANKID") return environment.text("PALS_APID") == step;
  const bool is_shell =
      environment.text("SLURM_STEP_NUM_TASKS") && is_interactive_step(environment);
  return is_shell && (convention.launcher == "srun" ||
                      (convention.mark == "PMI_RANK" && environment.text("PMI_RANK") == "0"));
}

// A single task of srun may have run any other launcher, so the search goes on past it.
bool is_single_task(const ForeignLaunch& launch) {
  return launch.launcher == "srun" && launch.size == 1;
}

std::optional<ForeignLaunch> find_known_launch(const Environment& environment) {
  std::optional<ForeignLaunch> launch;
  for (const Convention& convention : conventions()) {
    if (!environment.text(convention.mark) || is_left_by_srun(environment, convention)) continue;
    launch = read_launch(
        convention.mark == "PALS_RANKID" ? with_size_from_pals(environment) : environment,
        convention);
    if (!is_single_task(*launch)) break;
  }
  return launch;
}

}  // namespace

std::optional<ForeignLaunch> find_foreign_launch(const Environment& environment) {
  std::optional<ForeignLaunch> launch = find_known_launch(environment);
  // Each task may have started several processes, as DeepSpeed's launcher does.
  const auto world_size = parse_integer(environment.text("WORLD_SIZE").value_or(""));
  if (environment.text("RANK") && world_size > (launch ? launch->size : 1)) {
    return read_launch(environment, like_torchrun());
  }
  if (launch && !is_single_task(*launch)) return launch;
  for (const std::string_view name : kBareRanks) {
    if (parse_integer(environment.text(name).value_or("")) <= 0) continue;
    throw Error(ErrorKind::kInvalidArgument,
                fmt::format("{} says that this process is one of several, but not of how many. "
                            "Start the job with horovodrun, or set RANK and WORLD_SIZE. {}",
                            name, kAdviceToRunAlone));
  }
  return launch;
}

}  // namespace hvd
