// Runs a job: connects the supervisor to agents, signals, the console and the rendezvous server.
#pragma once

#include "launcher/plan/options.h"

namespace hvd::launcher {

// Returns the launcher's exit status. It takes over the process's signals and standard streams, so
// the process should then exit. Bad input throws before anything is started.
int run_job(const Options& options);

}  // namespace hvd::launcher
