#include "launcher/system/descendants.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdint>
#include <filesystem>
#include <map>
#include <sstream>
#include <string>

#include "common/environment.h"
#include "common/error.h"
#include "launcher/system/descriptors.h"

namespace hvd::launcher {
namespace {

// /proc/<pid>/task/<tid>/children would be quicker, but kernels may be built without it.
std::multimap<pid_t, ProcessEntry> processes_by_parent() {
  std::multimap<pid_t, ProcessEntry> processes;
  for (const auto& entry : std::filesystem::directory_iterator("/proc")) {
    if (!parse_integer(entry.path().filename().native())) continue;
    const Descriptor stat(::open((entry.path() / "stat").c_str(), O_RDONLY | O_CLOEXEC));
    if (!stat) continue;  // It has just gone.
    if (const auto process = parse_process_stat(read_to_end(stat))) {
      processes.emplace(process->parent, *process);
    }
  }
  return processes;
}

}  // namespace

std::optional<ProcessEntry> parse_process_stat(std::string_view stat) {
  // The name in brackets may itself hold blanks and brackets.
  const std::size_t name_end = stat.rfind(')');
  const auto pid = parse_integer(stat.substr(0, stat.find('(')));
  if (!pid || name_end == std::string_view::npos) return std::nullopt;
  ProcessEntry process{.pid = static_cast<pid_t>(*pid)};
  std::istringstream fields{std::string(stat.substr(name_end + 1))};
  char state = 0;
  if (!(fields >> state >> process.parent >> process.group)) return std::nullopt;
  process.is_held_by_debugger = state == 't';
  return process;
}

std::optional<bool> handles_signal(pid_t pid, int signal) {
  const std::string status = read_file_or_nothing("/proc/" + std::to_string(pid) + "/status");
  for (const std::string_view label : {"\nSigIgn:", "\nSigCgt:"}) {
    const std::size_t start = status.find(label);
    if (start == std::string::npos) return std::nullopt;
    std::uint64_t mask = 0;
    std::istringstream(status.substr(start + label.size())) >> std::hex >> mask;
    if ((mask >> (signal - 1)) % 2 == 1) return true;
  }
  return false;
}

void adopt_orphans() {
  if (::prctl(PR_SET_CHILD_SUBREAPER, 1) != 0) throw system_error("become a subreaper");
}

std::vector<ProcessEntry> list_descendants() {
  auto remaining = processes_by_parent();
  std::vector<ProcessEntry> found;
  const auto take_children_of = [&](pid_t parent) {
    while (auto child = remaining.extract(parent)) found.push_back(child.mapped());
  };
  take_children_of(::getpid());
  for (std::size_t visited = 0; visited < found.size();) take_children_of(found[visited++].pid);
  return found;
}

bool reap_children(const std::function<void(pid_t, const ExitStatus&)>& on_exit) {
  for (;;) {
    int status = 0;
    const pid_t child = ::waitpid(-1, &status, WNOHANG);
    if (child <= 0) return child == 0;
    on_exit(child, ExitStatus::from_wait(status));
  }
}

void kill_descendants() {
  for (const ProcessEntry& process : list_descendants()) ::kill(process.pid, SIGKILL);
}

void kill_and_reap_descendants() {
  while (reap_children([](pid_t, const ExitStatus&) {})) {
    kill_descendants();
    ::waitpid(-1, nullptr, 0);
  }
}

}  // namespace hvd::launcher
