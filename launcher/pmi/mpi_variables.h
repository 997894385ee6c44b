// The variables from which MPI libraries learn who started them.
#pragma once

#include <cstdint>
#include <string>

#include "common/environment.h"

namespace hvd::launcher {

// Where one rank finds the agent.
struct MpiDoor {
  std::uint16_t port = 0;
  int rank = 0;
  int pmi_id = 0;
  std::string world_name;  // Empty if this host cannot serve PMIx.
  std::string host_name;
  bool is_oversubscribed = false;
  std::string private_directory;  // Only if other agents of the job run on this machine.
};

// Removes what srun, mpirun or another horovodrun has told the process that started us. With that,
// all ranks would claim one place in its world.
void isolate_from_outer_mpi(Environment::Variables& variables);

// A rank's isolated environment gets one of these two.
void leave_mpi_alone(Environment& environment);
void direct_mpi_to(const MpiDoor& door, Environment& environment);

// The name that the agent's PMIx server has for itself.
inline constexpr const char* kPmixServerName = "hvd-agent";

}  // namespace hvd::launcher
