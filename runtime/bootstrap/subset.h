// Forms a job from some of the launched ranks, for init(comm=[...]).
#pragma once

#include <vector>

#include "runtime/settings.h"

namespace hvd {

// Renumbers `settings` by the order of `ranks`. The ranks that are not listed get a warning, and
// form a job of their own. Throws an Error of kind kInvalidArgument for a list that names no job.
void narrow_to_subset(Settings& settings, const std::vector<int>& ranks);

}  // namespace hvd
