// Broadcasts through the key-value store of Hydra, the mpirun of MPICH and its relatives.
//
// This uses version 1 of the PMI wire protocol. Using MPI itself would mean finding its library,
// and MPICH before 4.2 may hang in MPI_Finalize after a message between hosts.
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
