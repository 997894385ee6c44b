// Passes one message through the MPI library of the mpirun that started us. It is opened at run
// time, so nothing links to MPI.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "runtime/bootstrap/foreign_launch.h"

namespace hvd {

// Overwrites every rank's bytes with those of the first. All have the same length.
using Broadcast = std::function<void(std::string& bytes)>;

// A broadcast among `members`, which are ranks of MPI_COMM_WORLD. Unless the program has, this
// initialises MPI, which waits for every rank of the launch, and finalises it at a successful exit.
// Throws an Error of kind kSystem if there is no library that belongs to this mpirun.
Broadcast open_mpi_broadcast(const ForeignLaunch& launch, const std::vector<int>& members,
                             bool wants_threads);

}  // namespace hvd
