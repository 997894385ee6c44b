// Finds and ends everything below this process, whichever session or group it moved to.
#pragma once

#include <sys/types.h>

#include <functional>
#include <optional>
#include <string_view>
#include <vector>

#include "launcher/system/exit_status.h"

namespace hvd::launcher {

struct ProcessEntry {
  pid_t pid = 0;
  pid_t parent = 0;
  pid_t group = 0;
};

// Reads the text of /proc/<pid>/stat.
std::optional<ProcessEntry> parse_process_stat(std::string_view stat);

// Makes orphaned descendants our children instead of init's, so that none gets away.
void adopt_orphans();

std::vector<ProcessEntry> list_descendants();

// Collects the children that have ended, without waiting. Returns whether any child is left.
bool reap_children(const std::function<void(pid_t, const ExitStatus&)>& on_exit);

// One round of SIGKILL. A process may fork meanwhile, so repeat it whenever a child has ended.
void kill_descendants();

// Kills and collects until no child is left.
void exterminate_descendants();

}  // namespace hvd::launcher
