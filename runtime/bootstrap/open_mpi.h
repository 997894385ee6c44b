// Passes an invitation through Open MPI. Its library is opened at run time, so nothing links to it.
#pragma once

#include <vector>

#include "runtime/bootstrap/foreign_launch.h"
#include "runtime/bootstrap/invitation.h"

namespace hvd {

// A broadcast among `members`, which are ranks of MPI_COMM_WORLD. Unless the program has, this
// initialises MPI, which waits for every rank of the launch, and finalises it at a successful exit.
// Throws an Error of kind kSystem if there is no library that belongs to this mpirun.
Broadcast open_mpi_broadcast(const ForeignLaunch& launch, const std::vector<int>& members,
                             bool wants_threads);

}  // namespace hvd
