#include "runtime/bootstrap/foreign_launch.h"

#include <fmt/core.h>

#include <array>
#include <vector>

#include "common/error.h"
#include "common/variables.h"

namespace hvd {
namespace {

// Slurm numbers its batch, extern and interactive steps from here.
constexpr std::int64_t kFirstSpecialStep = 0xfffffff0;

struct Convention {
  std::string_view launcher;
  std::string_view mark;  // A variable that only this launcher sets.
  std::string_view rank;
  std::string_view size;
  std::string_view local_size;
  MpiFamily mpi;
  std::vector<std::string_view> identity;
};

std::array<Convention, 4> conventions() {
  return {{
      {"torchrun",
       "TORCHELASTIC_RUN_ID",
       "RANK",
       "WORLD_SIZE",
       "LOCAL_WORLD_SIZE",
       MpiFamily::kNone,
       {"TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT", "MASTER_ADDR", "MASTER_PORT"}},
      {"mpirun",
       "OMPI_COMM_WORLD_SIZE",
       "OMPI_COMM_WORLD_RANK",
       "OMPI_COMM_WORLD_SIZE",
       "OMPI_COMM_WORLD_LOCAL_SIZE",
       MpiFamily::kOpenMpi,
       {"PMIX_NAMESPACE", "OMPI_MCA_orte_hnp_uri"}},
      // Hydra, the launcher of MPICH, Intel MPI and MVAPICH. srun may set PMI_RANK too.
      {"mpirun",
       "MPI_LOCALNRANKS",
       "PMI_RANK",
       "PMI_SIZE",
       "MPI_LOCALNRANKS",
       MpiFamily::kHydra,
       {}},
      // A batch script has SLURM_PROCID too, but no step. On one node, the tasks per node are a
      // plain number.
      {"srun",
       "SLURM_STEP_NUM_TASKS",
       "SLURM_PROCID",
       "SLURM_STEP_NUM_TASKS",
       "SLURM_STEP_TASKS_PER_NODE",
       MpiFamily::kNone,
       {"SLURM_CLUSTER_NAME", "SLURM_JOB_ID", "SLURM_RESTART_COUNT", "SLURM_STEP_ID"}},
  }};
}

// An interactive step runs one shell, whatever its number of tasks.
bool is_interactive_step(const Environment& environment) {
  const auto step = parse_integer(environment.text("SLURM_STEP_ID").value_or(""));
  return environment.text("SLURM_PTY_PORT") || !step || *step < 0 || *step >= kFirstSpecialStep;
}

int read_number(const Environment& environment, const Convention& convention, std::string_view name,
                int min, int max) {
  if (const auto number = environment.integer(name, min, max)) return static_cast<int>(*number);
  throw Error(ErrorKind::kInvalidArgument,
              fmt::format("{} is not set, though {} says that {} started this process. Keep both, "
                          "or unset both to run alone",
                          name, convention.mark, convention.launcher));
}

ForeignLaunch read_launch(const Environment& environment, const Convention& convention) {
  ForeignLaunch launch{.launcher = convention.launcher, .mpi = convention.mpi};
  launch.size = read_number(environment, convention, convention.size, 1, kMaxRanks);
  launch.rank = read_number(environment, convention, convention.rank, 0, launch.size - 1);
  launch.is_on_one_host = environment.text(convention.local_size) == std::to_string(launch.size);
  for (const std::string_view name : convention.identity) {
    if (const auto value = environment.text(name))
      launch.identity += fmt::format("{}={} ", name, *value);
  }
  return launch;
}

}  // namespace

std::optional<ForeignLaunch> find_foreign_launch(const Environment& environment) {
  for (const Convention& convention : conventions()) {
    if (!environment.text(convention.mark)) continue;
    if (convention.launcher == "srun" && is_interactive_step(environment)) continue;
    return read_launch(environment, convention);
  }
  return std::nullopt;
}

}  // namespace hvd
