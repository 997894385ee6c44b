#include "launcher/system/exit_status.h"

#include <fmt/core.h>
#include <sys/wait.h>

#include <array>
#include <csignal>
#include <string_view>
#include <utility>

namespace hvd::launcher {
namespace {

// The signals that end jobs in practice. sigabbrev_np would need glibc 2.32.
constexpr auto kSignalNames = std::to_array<std::pair<int, std::string_view>>({
    {SIGHUP, "HUP"},
    {SIGINT, "INT"},
    {SIGQUIT, "QUIT"},
    {SIGILL, "ILL"},
    {SIGTRAP, "TRAP"},
    {SIGABRT, "ABRT"},
    {SIGBUS, "BUS"},
    {SIGFPE, "FPE"},
    {SIGKILL, "KILL"},
    {SIGUSR1, "USR1"},
    {SIGSEGV, "SEGV"},
    {SIGUSR2, "USR2"},
    {SIGPIPE, "PIPE"},
    {SIGALRM, "ALRM"},
    {SIGTERM, "TERM"},
    {SIGXCPU, "XCPU"},
    {SIGXFSZ, "XFSZ"},
    {SIGSYS, "SYS"},
});

}  // namespace

ExitStatus ExitStatus::from_wait(int wait_status) {
  if (WIFSIGNALED(wait_status)) return {.signal = WTERMSIG(wait_status)};
  return {.code = WEXITSTATUS(wait_status)};
}

std::string ExitStatus::describe() const {
  if (!start_error.empty()) return fmt::format("did not start (status {}): {}", code, start_error);
  if (has_aborted_mpi) return fmt::format("called MPI_Abort with code {}", code);
  const std::string how = signal != 0 ? "was killed by " + describe_signal(signal)
                                      : fmt::format("exited with status {}", code);
  return is_out_of_memory ? how + ", most likely because it ran out of memory" : how;
}

std::string describe_signal(int signal) {
  for (const auto& [number, name] : kSignalNames) {
    if (number == signal) return fmt::format("signal {} (SIG{})", signal, name);
  }
  return fmt::format("signal {}", signal);
}

int signal_named(std::string_view name) {
  for (const auto& [number, known] : kSignalNames) {
    if (known == name) return number;
  }
  return 0;
}

}  // namespace hvd::launcher
