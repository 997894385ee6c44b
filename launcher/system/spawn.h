// Starts child processes in a known state, and collects them.
#pragma once

#include <sys/resource.h>
#include <sys/types.h>

#include <array>
#include <optional>
#include <string>
#include <vector>

#include "common/environment.h"
#include "common/error.h"
#include "launcher/system/exit_status.h"

namespace hvd::launcher {

struct SpawnRequest {
  std::string program;                 // Without a slash, it is sought on `environment`'s PATH.
  std::vector<std::string> arguments;  // Starting with argv[0].
  Environment environment;
  std::array<int, 3> standard_descriptors{0, 1, 2};
  std::optional<rlimit> descriptor_limit;
  bool dies_with_parent = false;  // To the kernel, the parent is the calling thread.
  std::vector<int> ignored_signals;
  std::vector<int> cpus;  // Its affinity mask. Empty: ours.
};

// The program itself is at fault: it is missing, or cannot be executed.
class StartError : public Error {
 public:
  StartError(const std::string& program, int code);

  // 127 or 126, as in a shell.
  ExitStatus exit_status() const { return {.code = status_, .start_error = what()}; }

 private:
  int status_;
};

// Returns once the program runs: in a session of its own, with no signal blocked or, unless asked
// for, ignored.
pid_t spawn(const SpawnRequest& request);

// The file that spawn() would run. Throws a StartError if there is none.
std::string find_program(const std::string& program, const Environment& environment);

// Makes it the working directory, and so that of the children.
void enter_directory(const std::string& directory);

// Runs the program in this very process, or else throws a StartError.
[[noreturn]] void replace_this_process(std::vector<std::string> arguments,
                                       const Environment& environment);

// By a signal, and not yet continued.
bool is_stopped(pid_t child);

ExitStatus wait_for(pid_t child);
// Nothing while the child runs.
std::optional<ExitStatus> try_wait_for(pid_t child);

}  // namespace hvd::launcher
