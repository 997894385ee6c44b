// Broadcasts the rendezvous address among ranks that an mpirun or Flux has started.
//
// MPI and its launchers send in the clear, and the address holds the job's secret. So each rank
// sends a one-time public key, and gets the bytes encrypted for that key.
#pragma once

#include <vector>

#include "common/deadline.h"
#include "common/environment.h"
#include "runtime/bootstrap/address_exchange.h"
#include "runtime/bootstrap/foreign_launch.h"

namespace hvd {

// Broadcasts through the key-value store of Flux, or of Hydra, the mpirun of MPICH and its
// relatives.
//
// This uses version 1 of the PMI wire protocol. Using MPI itself would mean finding its library,
// and MPICH before 4.2 may hang in MPI_Finalize after a message between hosts.
//
// A broadcast among `members`, from the first of them, which waits for every rank of the launch.
// The program may use MPI before or after. Throws an Error of kind kSystem if PMI is not
// connected.
Broadcast pmi_broadcast(const Environment& environment, int rank, const std::vector<int>& members,
                        const WaitLimit& wait_limit);

// Broadcasts through Open MPI. Its library is loaded at run time, so nothing links to it.
// A broadcast among `members`, which are ranks of MPI_COMM_WORLD. If the program has not
// initialised MPI, this does so, which waits for every launched rank, and finalises it at a
// successful exit. Throws an Error of kind kSystem if no library matches this mpirun.
Broadcast open_mpi_broadcast(const ForeignLaunch& launch, const std::vector<int>& members,
                             bool wants_threads);

}  // namespace hvd
