// The command line and the rank file of LSF's jsrun.
#pragma once

#include <string>
#include <vector>

#include "launcher/mpi/invocation.h"
#include "launcher/plan/layout.h"

namespace hvd::launcher {

// An explicit resource file that splits each host's cores evenly among its ranks. The slots of
// `cores` are cores, and jsrun counts hardware threads.
std::string jsrun_rank_file(const Layout& layout, const std::vector<Host>& cores,
                            int threads_per_core);

// --binding-args takes the place of the rank file.
Invocation plan_jsrun(const Options& options, const Environment& inherited,
                      const std::string& rank_file_path);

}  // namespace hvd::launcher
