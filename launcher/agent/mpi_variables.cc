#include "launcher/agent/mpi_variables.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <string_view>

namespace hvd::launcher {
namespace {

constexpr auto kIdentityPrefixes = std::to_array<std::string_view>(
    {"PMI_", "PMIX_", "OMPI_COMM_WORLD_", "OMPI_MCA_ess_base_", "OMPI_MCA_orte_ess_"});
// These variables describe how the library is installed or tuned, so they are kept.
constexpr auto kSettingPrefixes = std::to_array<std::string_view>(
    {"PMI_DEBUG", "PMI_NO_", "PMI_MMAP_", "PMIX_DEBUG", "PMIX_MCA_", "PMIX_INSTALL_PREFIX",
     "PMIX_PREFIX", "PMIX_ROOT", "PMIX_HOME", "PMIX_DIR"});
constexpr auto kIdentityNames = std::to_array<std::string_view>(
    {"MPI_LOCALNRANKS", "MPI_LOCALRANKID", "OMPI_APP_CTX_NUM_PROCS", "OMPI_FIRST_RANKS",
     "OMPI_MCA_ess", "OMPI_MCA_orte_app_num", "OMPI_MCA_orte_bound_at_launch",
     "OMPI_MCA_orte_hnp_uri", "OMPI_MCA_orte_jobfam_session_dir", "OMPI_MCA_orte_launch",
     "OMPI_MCA_orte_local_daemon_uri", "OMPI_MCA_orte_num_nodes", "OMPI_MCA_orte_top_session_dir",
     "OMPI_MCA_pmix", "OMPI_NUM_APP_CTX", "OMPI_UNIVERSE_SIZE"});

// Open MPI 4 guesses its launcher with its "schizo" components, so we turn them off. The Slurm one
// takes any process in a step for a task, and the mpirun one takes any other process for a
// singleton.
constexpr std::string_view kGuessers = "OMPI_MCA_schizo";
constexpr std::string_view kNoGuess = "ompi";

bool is_identity(std::string_view name) {
  const auto begins = [name](std::string_view prefix) { return name.starts_with(prefix); };
  return std::ranges::count(kIdentityNames, name) > 0 ||
         (std::ranges::any_of(kIdentityPrefixes, begins) &&
          std::ranges::none_of(kSettingPrefixes, begins));
}

void direct_pmix_to(const MpiServerAddress& server, Environment& environment) {
  environment.set("PMIX_NAMESPACE", server.world_name);
  environment.set("PMIX_RANK", std::to_string(server.rank));
  environment.set("PMIX_HOSTNAME", server.host_name);
  environment.set("PMIX_SECURITY_MODE", "native");
  environment.set("PMIX_GDS_MODULE", "hash");
  // A client uses the newest version that it knows.
  for (const char* version : {"21", "3", "4", "41"}) {
    environment.set(fmt::format("PMIX_SERVER_URI{}", version),
                    fmt::format("{}.0;tcp4://127.0.0.1:{}", kPmixServerName, server.port));
  }
  environment.set(kGuessers, std::string(kNoGuess));
  // Addresses must be exchanged in the fence, since we cannot serve them later.
  environment.set("OMPI_MCA_pmix_base_async_modex", "0");
  environment.set("OMPI_MCA_pmix_base_collect_data", "1");
  // This makes a waiting rank yield its core.
  if (server.is_oversubscribed) environment.set("OMPI_MCA_mpi_oversubscribe", "1");
  // Open MPI names its shared memory by machine, job and local rank, which would clash between
  // agents.
  if (!server.private_directory.empty()) {
    environment.set("OMPI_MCA_btl_vader_backing_directory", server.private_directory);
  }
}

}  // namespace

void isolate_from_outer_mpi(Environment::Variables& variables) {
  std::erase_if(variables, [](const auto& variable) {
    return is_identity(variable.first) ||
           (variable.first == kGuessers && variable.second == kNoGuess);
  });
}

// Otherwise Open MPI 4 aborts because Slurm's PMI is missing. SLURM_STEPID still holds the step's
// id.
void leave_mpi_alone(Environment& environment) { environment.unset("SLURM_STEP_ID"); }

// We use PMI_PORT, since PMI_FD fails under any wrapper that closes descriptors. PMI_FD also needs
// PMI_RANK and PMI_SIZE, from which other libraries would conclude that mpirun started them.
void direct_mpi_to(const MpiServerAddress& server, Environment& environment) {
  environment.set("PMI_PORT", fmt::format("127.0.0.1:{}", server.port));
  environment.set("PMI_ID", std::to_string(server.pmi_id));
  // MPICH 5 refuses to choose a protocol when the PMIx variables are set too.
  environment.set("MPIR_CVAR_PMI_VERSION", "1");
  if (!server.world_name.empty()) direct_pmix_to(server, environment);
}

}  // namespace hvd::launcher
