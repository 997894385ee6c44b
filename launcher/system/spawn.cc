#include "launcher/system/spawn.h"

#include <fmt/core.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstring>
#include <system_error>

#include "launcher/system/descriptors.h"

namespace hvd::launcher {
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

void reset_signals() {
  for (int signal = 1; signal < NSIG; ++signal) static_cast<void>(std::signal(signal, SIG_DFL));
  sigset_t none;
  ::sigemptyset(&none);
  ::pthread_sigmask(SIG_SETMASK, &none, nullptr);
}

// Runs between fork and exec, so it must not allocate. Returns only on failure, with errno set.
void become_program(const SpawnRequest& request, pid_t parent, char** arguments, char** variables) {
  if (::setsid() < 0) return;
  if (request.dies_with_parent) {
    if (::prctl(PR_SET_PDEATHSIG, SIGKILL) != 0) return;
    if (::getppid() != parent) ::_exit(1);  // It died before the request took effect.
  }
  for (int target = 0; const int source : request.standard_descriptors) {
    if (::dup2(source, target++) < 0) return;
  }
  if (request.descriptor_limit) ::setrlimit(RLIMIT_NOFILE, &*request.descriptor_limit);
  reset_signals();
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

// posix_spawn cannot set a parent-death signal or a limit.
pid_t spawn(const SpawnRequest& request) {
  std::vector<std::string> words = request.arguments;
  std::vector<std::string> assignments = assignments_of(request.environment);
  std::vector<char*> arguments = pointers_to(words);
  std::vector<char*> variables = pointers_to(assignments);
  Pipe failure = Pipe::open();  // A successful exec closes it unwritten.
  const pid_t parent = ::getpid();

  const pid_t child = ::fork();
  if (child < 0) throw system_error("start a process");
  if (child == 0) {
    become_program(request, parent, arguments.data(), variables.data());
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

ExitStatus wait_for(pid_t child) { return collect(child, 0).value_or(ExitStatus{}); }

std::optional<ExitStatus> try_wait_for(pid_t child) { return collect(child, WNOHANG); }

}  // namespace hvd::launcher
