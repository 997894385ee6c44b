// The launcher's share of --resume-dir: it keeps other jobs out of the folder. The ranks do the
// rest.
#pragma once

#include "launcher/plan/options.h"

namespace hvd::launcher {

// Creates and locks the folder until this process ends, and tells the ranks of it
// through `options`. Throws if another job has it.
void claim_resume_folder(Options& options);

// Returns whether any job's ranks have used the folder.
bool was_resume_folder_used(const Options& options);

}  // namespace hvd::launcher
