// How a process ended.
#pragma once

#include <string>
#include <string_view>

namespace hvd::launcher {

struct ExitStatus {
  int code = 0;
  int signal = 0;           // Not 0 if a signal killed the process.
  std::string start_error;  // Not empty if the program never ran.
  bool is_out_of_memory =
      false;  // The kernel's OOM killer has just killed a process on that host.
  bool has_aborted_mpi = false;  // If so, `code` is the argument of MPI_Abort.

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

}  // namespace hvd::launcher
