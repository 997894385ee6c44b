#pragma once

#include <hvd.h>

#include "runtime/bootstrap/bootstrap.h"

namespace hvd {

// Checks the options of hvd_init, which may be null. The request borrows them. Throws an Error of
// kind kInvalidArgument.
JoinRequest read_init_options(const hvd_init_options* options);

}  // namespace hvd
