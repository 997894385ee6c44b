// Broadcasts through Open MPI. Its library is loaded at run time, so nothing links to it.
#pragma once

#include <vector>

#include "runtime/bootstrap/foreign_launch.h"
#include "runtime/bootstrap/invitation.h"

namespace hvd {

// A broadcast among `members`, which are ranks of MPI_COMM_WORLD. If the program has not
// initialised MPI, this does so, which waits for every launched rank, and finalises it at a
// successful exit. Throws an Error of kind kSystem if no library matches this mpirun.
Broadcast open_mpi_broadcast(const ForeignLaunch& launch, const std::vector<int>& members,
                             bool wants_threads);

}  // namespace hvd
