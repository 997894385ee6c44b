// Builds the command line and the rank file for LSF's jsrun.
#pragma once

#include <string>
#include <vector>

#include "launcher/mpi/invocation.h"
#include "launcher/plan/layout.h"

namespace hvd::launcher {

// Returns an explicit resource file (ERF) that splits each host's cores evenly among its ranks.
// `cores` counts cores in its slots, while jsrun counts hardware threads.
std::string jsrun_rank_file(const Layout& layout, const std::vector<Host>& cores,
                            int threads_per_core);

// With --binding-args, the rank file is not used.
Invocation plan_jsrun(const Options& options, const Environment& inherited,
                      const std::string& rank_file_path);

}  // namespace hvd::launcher
