// The environment variables from which MPI libraries learn how they were launched.
#pragma once

#include <cstdint>
#include <string>

#include "common/environment.h"

namespace hvd::launcher {

// Where one rank's MPI library reaches the agent.
struct MpiServerAddress {
  std::uint16_t port = 0;
  int rank = 0;
  int pmi_id = 0;
  std::string world_name;  // Empty if this host cannot serve PMIx.
  std::string host_name;
  bool is_oversubscribed = false;
  std::string private_directory;  // Only if other agents of the job run on this machine.
};

// Removes the variables that an outer srun, mpirun or horovodrun gave to the launcher. With them,
// all our ranks would claim the same rank in the outer MPI world.
void isolate_from_outer_mpi(Environment::Variables& variables);

// After isolate_from_outer_mpi(), apply one of these two to each rank's environment.
void leave_mpi_alone(Environment& environment);
void direct_mpi_to(const MpiServerAddress& server, Environment& environment);

// The namespace of the agent's PMIx server.
inline constexpr const char* kPmixServerName = "hvd-agent";

}  // namespace hvd::launcher
