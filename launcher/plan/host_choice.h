// Fills in the hosts and the size of the job.
#pragma once

#include "common/environment.h"
#include "launcher/plan/input_text.h"
#include "launcher/plan/options.h"

namespace hvd::launcher {

// Afterwards hosts, process_count, scheduler and allocated_hosts are final.
void choose_hosts(Options& options, const Environment& environment, const FileReader& read);

}  // namespace hvd::launcher
