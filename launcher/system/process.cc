#include "launcher/system/process.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <sched.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstring>
#include <filesystem>
#include <sstream>
#include <system_error>
#include <utility>

#include "launcher/system/descriptors.h"
#include "launcher/system/text.h"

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

namespace {

constexpr int kNotFoundStatus = 127;
constexpr int kNotExecutableStatus = 126;

std::string explain(const std::string& program, int code) {
  const bool searched_path = code == ENOENT && program.find('/') == std::string::npos;
  std::string reason = searched_path ? "command not found" : std::generic_category().message(code);
  if (code == ENOENT && ::access(program.c_str(), X_OK) == 0) {
    reason += searched_path ? " (for the file in this directory, write ./ before its name)"
                            : " (the file exists, so check the interpreter on its #! line)";
  } else if (code == ENOENT && program.find(' ') != std::string::npos) {
    reason += " (no shell splits the command: drop the quotes, or use bash -c)";
  }
  return fmt::format("cannot run '{}': {}", program, reason);
}

std::vector<char*> pointers_to(std::vector<std::string>& words) {
  std::vector<char*> pointers;
  pointers.reserve(words.size() + 1);
  for (std::string& word : words) pointers.push_back(word.data());
  pointers.push_back(nullptr);
  return pointers;
}

std::vector<std::string> assignments_of(const Environment& environment) {
  std::vector<std::string> assignments;
  for (const auto& [name, value] : environment.variables()) {
    assignments.push_back(fmt::format("{}={}", name, value));
  }
  return assignments;
}

// One cpu_set_t ends at CPU 1023, and several in a row make a longer mask.
std::vector<cpu_set_t> mask_of(const std::vector<int>& cpus) {
  std::vector<cpu_set_t> mask(cpus.empty() ? 0 : std::ranges::max(cpus) / CPU_SETSIZE + 1);
  for (const int cpu : cpus) CPU_SET_S(cpu, mask.size() * sizeof(cpu_set_t), mask.data());
  return mask;
}

void reset_signals(const std::vector<int>& ignored) {
  for (int signal = 1; signal < NSIG; ++signal) static_cast<void>(std::signal(signal, SIG_DFL));
  for (const int signal : ignored) static_cast<void>(std::signal(signal, SIG_IGN));
  sigset_t none;
  ::sigemptyset(&none);
  ::pthread_sigmask(SIG_SETMASK, &none, nullptr);
}

// Runs between fork and exec, so it must not allocate. Returns only on failure, with errno set.
void become_program(const SpawnRequest& request, pid_t parent, const std::vector<cpu_set_t>& mask,
                    char** arguments, char** variables) {
  leave_process_group();
  if (request.dies_with_parent) {
    if (::prctl(PR_SET_PDEATHSIG, SIGKILL) != 0) return;
    if (::getppid() != parent) ::_exit(1);  // The parent died before prctl took effect.
  }
  for (int target = 0; const int source : request.standard_descriptors) {
    if (::dup2(source, target++) < 0) return;
  }
  if (request.descriptor_limit) ::setrlimit(RLIMIT_NOFILE, &*request.descriptor_limit);
  if (!mask.empty() && ::sched_setaffinity(0, mask.size() * sizeof(cpu_set_t), mask.data()) != 0) {
    return;
  }
  reset_signals(request.ignored_signals);
  environ = variables;  // execvpe would search our PATH instead of the child's.
  ::execvp(request.program.c_str(), arguments);
}

std::optional<ExitStatus> collect(pid_t child, int flags) {
  int status = 0;
  for (;;) {
    const pid_t result = ::waitpid(child, &status, flags);
    if (result == child) return ExitStatus::from_wait(status);
    if (result == 0) return std::nullopt;
    if (errno != EINTR) throw system_error("wait for a child process");
  }
}

}  // namespace

StartError::StartError(const std::string& program, int code)
    : Error(ErrorKind::kSystem, explain(program, code)),
      status_(code == ENOENT ? kNotFoundStatus : kNotExecutableStatus) {}

void leave_process_group() {
  ::setpgid(0, 0);
  const Descriptor terminal(::open("/dev/tty", O_RDONLY | O_NONBLOCK | O_CLOEXEC));
  if (terminal) ::ioctl(terminal.get(), TIOCNOTTY);
}

// This uses fork, since posix_spawn can set neither a parent-death signal nor a resource limit.
pid_t spawn(const SpawnRequest& request) {
  std::vector<std::string> words = request.arguments;
  std::vector<std::string> assignments = assignments_of(request.environment);
  std::vector<char*> arguments = pointers_to(words);
  std::vector<char*> variables = pointers_to(assignments);
  const std::vector<cpu_set_t> mask = mask_of(request.cpus);
  Pipe failure = Pipe::open();  // The child writes its errno here, unless exec succeeds.
  const pid_t parent = ::getpid();

  const pid_t child = ::fork();
  if (child < 0) throw system_error("start a process");
  if (child == 0) {
    become_program(request, parent, mask, arguments.data(), variables.data());
    const int code = errno;
    ::_exit(::write(failure.writer.get(), &code, sizeof(code)) < 0 ? kNotExecutableStatus : 1);
  }

  failure.writer.close();
  const std::string report = read_to_end(failure.reader);
  if (report.size() != sizeof(int)) return child;
  int code = 0;
  std::memcpy(&code, report.data(), sizeof(code));
  wait_for(child);
  throw StartError(request.program, code);
}

std::string find_program(const std::string& program, const Environment& environment) {
  std::vector<std::filesystem::path> candidates;
  if (program.find('/') != std::string::npos) {
    candidates.emplace_back(program);
  } else {
    std::istringstream path(environment.text("PATH").value_or("/bin:/usr/bin") + ":");
    for (std::string folder; std::getline(path, folder, ':');) {
      candidates.push_back(std::filesystem::path(folder) / program);
    }
  }
  int code = ENOENT;
  for (const std::filesystem::path& file : candidates) {
    std::error_code missing;
    if (!std::filesystem::is_regular_file(file, missing)) continue;
    if (::access(file.c_str(), X_OK) == 0) return file;
    code = EACCES;
  }
  throw StartError(program, code);
}

// Skip chdir if we are there already: after sudo -u, a process may be in a directory that it cannot
// enter.
void enter_directory(const std::string& directory) {
  std::error_code unknown;
  if (std::filesystem::current_path(unknown) == directory) return;
  if (::chdir(directory.c_str()) == 0) return;
  const std::string reason = std::generic_category().message(errno);
  throw Error(ErrorKind::kSystem,
              fmt::format("cannot enter the directory '{}': {}. Start horovodrun in a directory "
                          "that every host has",
                          directory, reason));
}

void replace_this_process(std::vector<std::string> arguments, const Environment& environment) {
  std::vector<std::string> assignments = assignments_of(environment);
  const std::vector<char*> words = pointers_to(arguments);
  const std::vector<char*> variables = pointers_to(assignments);
  ::execvpe(words[0], words.data(), variables.data());
  throw StartError(arguments[0], errno);
}

bool is_stopped(pid_t child) {
  siginfo_t state{};
  return ::waitid(P_PID, child, &state, WSTOPPED | WNOHANG | WNOWAIT) == 0 && state.si_pid == child;
}

ExitStatus wait_for(pid_t child) { return collect(child, 0).value_or(ExitStatus{}); }

std::optional<ExitStatus> try_wait_for(pid_t child) { return collect(child, WNOHANG); }

Captured capture(const std::vector<std::string>& command, const Environment& environment) {
  const Descriptor nothing = open_null_device();
  Pipe pipe = Pipe::open();
  const pid_t child =
      spawn({.program = command.front(),
             .arguments = command,
             .environment = environment,
             .standard_descriptors = {nothing.get(), pipe.writer.get(), pipe.writer.get()},
             .dies_with_parent = true});
  pipe.writer.close();
  std::string output = read_to_end(pipe.reader);
  return {wait_for(child), std::move(output)};
}

std::string run_command(const std::vector<std::string>& command) {
  Captured result = capture(command);
  if (result.status.is_success()) return std::move(result.output);
  throw Error(ErrorKind::kSystem,
              fmt::format("{} {}, and said {}", command.front(), result.status.describe(),
                          excerpt(trim_blanks(result.output))));
}

}  // namespace hvd::launcher
