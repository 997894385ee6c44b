// Formats the answers to `horovodrun --status` as a table or as JSON.
#pragma once

#include <string>
#include <vector>

#include "launcher/job/status_protocol.h"

namespace hvd::launcher {

std::string format_as_table(const JobStatus& status, bool with_stacks);
std::string format_as_json(const std::vector<JobStatus>& jobs, bool with_stacks, bool on_one_line);

}  // namespace hvd::launcher
