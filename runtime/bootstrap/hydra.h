// Passes an invitation through the store of Hydra, the mpirun of MPICH and its relatives.
//
// It speaks version 1 of the PMI wire protocol. MPI itself would do, but its library would have to
// be found, and MPICH before 4.2 may hang in MPI_Finalize after a message between hosts.
#pragma once

#include "common/environment.h"
#include "common/patience.h"
#include "runtime/bootstrap/invitation.h"

namespace hvd {

// A broadcast from the launched rank `root`, which waits for every rank of the launch. The program
// may use MPI before or after. Throws an Error of kind kSystem if Hydra is not connected.
Broadcast hydra_broadcast(const Environment& environment, int rank, int root,
                          const Patience& patience);

}  // namespace hvd
