// Checks the options of hvd_init, and turns them into a JoinRequest.
#pragma once

#include <hvd.h>

#include "runtime/bootstrap/bootstrap.h"

namespace hvd {

// The request borrows `options`, which may be null. Throws an Error of kind kInvalidArgument.
JoinRequest read_init_options(const hvd_init_options* options);

}  // namespace hvd
