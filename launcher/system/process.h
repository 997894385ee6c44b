// Starts child processes in a known state, waits for them, and describes how they ended.
#pragma once

#include <sys/resource.h>
#include <sys/types.h>

#include <array>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "common/environment.h"
#include "common/error.h"

namespace hvd::launcher {

// How a process ended.

struct ExitStatus {
  int code = 0;
  int signal = 0;                 // Not 0 if a signal killed the process.
  std::string start_error;        // Not empty if the program never ran.
  bool is_out_of_memory = false;  // The kernel's OOM killer has just killed a process on that host.
  bool has_aborted_mpi = false;   // If so, `code` is the argument of MPI_Abort.

  static ExitStatus from_wait(int wait_status);

  // What a shell puts in $?.
  int shell_status() const {
    if (has_aborted_mpi && code == 0) return 1;
    return signal != 0 ? 128 + signal : code;
  }
  bool is_success() const { return shell_status() == 0; }
  // Continues the sentence "rank 2 on node1 ...".
  std::string describe() const;

  bool operator==(const ExitStatus&) const = default;
};

// Returns "signal 9 (SIGKILL)".
std::string describe_signal(int signal);
// Takes a name such as "KILL". Returns 0 for an unknown name.
int signal_named(std::string_view name);

struct SpawnRequest {
  std::string program;                 // Without a slash, it is sought on `environment`'s PATH.
  std::vector<std::string> arguments;  // Starting with argv[0].
  Environment environment;
  std::array<int, 3> standard_descriptors{0, 1, 2};
  std::optional<rlimit> descriptor_limit;
  bool dies_with_parent = false;  // The kernel takes the calling thread as the parent.
  std::vector<int> ignored_signals;
  std::vector<int> cpus;  // Its affinity mask. If empty, it inherits ours.
};

// Thrown if the program is missing, or cannot be executed.
class StartError : public Error {
 public:
  StartError(const std::string& program, int code);

  // 127 or 126, as in a shell.
  ExitStatus exit_status() const { return {.code = status_, .start_error = what()}; }

 private:
  int status_;
};

// Gives this process a group of its own and no controlling terminal, so that it gets no Ctrl-C and
// cannot prompt. It stays in its session, by which PBS accounts for a job's processes and ends
// them.
void leave_process_group();

// Returns once the program is running. It has left our process group, has no blocked signals, and
// ignores only the requested ones.
pid_t spawn(const SpawnRequest& request);

// The file that spawn() would run. Throws a StartError if there is none.
std::string find_program(const std::string& program, const Environment& environment);

// Changes the working directory, which children then inherit.
void enter_directory(const std::string& directory);

// Executes the program in place of this process, or throws a StartError.
[[noreturn]] void replace_this_process(std::vector<std::string> arguments,
                                       const Environment& environment);

// Whether a signal has stopped the child.
bool is_stopped(pid_t child);

ExitStatus wait_for(pid_t child);
// Returns nothing while the child is running.
std::optional<ExitStatus> try_wait_for(pid_t child);

// Runs a short program, and captures its output.

struct Captured {
  ExitStatus status;
  std::string output;  // Both stdout and stderr.
};

// Throws a StartError if the program is missing.
Captured capture(const std::vector<std::string>& command,
                 const Environment& environment = Environment::current());

// The real CommandRunner. Its error quotes what a failed program printed.
std::string run_command(const std::vector<std::string>& command);

}  // namespace hvd::launcher
