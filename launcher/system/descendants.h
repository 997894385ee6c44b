// Finds and kills all descendants of this process, even those that changed their session or group.
#pragma once

#include <sys/types.h>

#include <functional>
#include <optional>
#include <string_view>
#include <vector>

#include "launcher/system/process.h"

namespace hvd::launcher {

struct ProcessEntry {
  pid_t pid = 0;
  pid_t parent = 0;
  pid_t group = 0;
  bool is_held_by_debugger = false;
};

// Reads the text of /proc/<pid>/stat.
std::optional<ProcessEntry> parse_process_stat(std::string_view stat);

// Whether the process catches or ignores the signal. Nothing if there is no such process.
std::optional<bool> handles_signal(pid_t pid, int signal);

// Makes this process a subreaper: orphaned descendants become its children, so that none escapes.
void adopt_orphans();

// A parent comes before its children.
std::vector<ProcessEntry> list_descendants();

// Reaps the children that have exited, without waiting. Returns whether any child is left.
bool reap_children(const std::function<void(pid_t, const ExitStatus&)>& on_exit);

// Sends SIGKILL to all descendants. One may fork meanwhile, so repeat it whenever a child exits.
void kill_descendants();

// Kills and reaps until no child is left.
void kill_and_reap_descendants();

}  // namespace hvd::launcher
