#include "launcher/remote/agent_process.h"

#include <unistd.h>

#include <csignal>
#include <utility>

#include "common/overloaded.h"
#include "common/thread.h"
#include "launcher/agent/agent_main.h"
#include "launcher/remote/ssh_login.h"
#include "launcher/system/process.h"

namespace hvd::launcher {
namespace {

struct SshProgram {
  Environment environment = Environment::current();  // One in which it runs.
  std::string settings;                              // What ssh -G prints for the host.
};

// Throws a StartError if there is no ssh program.
SshProgram ask_ssh_program(const Route& route) {
  SshProgram ssh;
  Captured answer = capture(ssh_command(route, {"-G"}), ssh.environment);
  // Many jobs have conda's libraries on this path, and the system's ssh rejects their OpenSSL.
  if (!answer.status.is_success()) {
    ssh.environment.unset("LD_LIBRARY_PATH");
    answer = capture(ssh_command(route, {"-G"}), ssh.environment);
  }
  ssh.settings = answer.output;
  return ssh;
}

}  // namespace

AgentProcess::AgentProcess(EventLoop& loop, Request request, Ends ends, Handlers handlers)
    : request_(std::move(request)), handlers_(std::move(handlers)) {
  post_ = [post = loop.poster(), life = std::weak_ptr(life_)](Task task) {
    post([life, run = std::move(task)] {
      if (!life.expired()) run();
    });
  };
  attempt([&] { start(std::move(ends)); });
}

AgentProcess::~AgentProcess() {
  if (child_ == 0 || request_.route.is_local()) return;
  ::kill(-child_, SIGKILL);  // Kill the whole group, which includes ssh's proxy command.
}

void AgentProcess::check_process() {
  if (child_ == 0) return;
  const auto status = try_wait_for(child_);
  if (!status) return;
  child_ = 0;
  post_([this, status] { handlers_.on_exit(*status); });
}

void AgentProcess::start(Ends ends) {
  const Route& route = request_.route;
  const auto script = [&] { return agent_script(route.remote, request_.agent_arguments); };
  switch (route.transport) {
    case Transport::kLocal:
      start_local_agent(ends);
      break;
    case Transport::kSsh:
      start_ssh(script(), std::move(ends));
      break;
    case Transport::kSrun:
      start_remote_shell(srun_command(route, script()), srun_environment(Environment::current()),
                         ends);
      break;
    case Transport::kShell:
      start_remote_shell(remote_shell_command(route, script()),
                         remote_shell_environment(route, Environment::current()), ends);
  }
}

void AgentProcess::start_local_agent(const Ends& ends) {
  // This path leads to our own code even if the file has been replaced by an upgrade.
  child_ = spawn({.program = "/proc/self/exe",
                  .arguments = {kAgentName, std::string(kAgentArgument)},
                  .environment = Environment::current(),
                  .standard_descriptors = {ends.stream.get(), ends.stream.get(), STDERR_FILENO},
                  .descriptor_limit = request_.descriptor_limit});
}

// The remote shell ignores the signals that a scheduler sends to every process, or the ranks would
// lose their time to save.
void AgentProcess::start_remote_shell(const Words& words, Environment environment,
                                      const Ends& ends) {
  post_([this, words] { handlers_.on_note("running " + quote_words(words)); });
  environment.set("SSH_ASKPASS_REQUIRE", "never");
  child_ = spawn({.program = words.front(),
                  .arguments = words,
                  .environment = std::move(environment),
                  .standard_descriptors = {ends.stream.get(), ends.stream.get(), ends.errors.get()},
                  .descriptor_limit = request_.descriptor_limit,
                  .dies_with_parent = true,
                  .ignored_signals = {kRelayedSignals.begin(), kRelayedSignals.end()}});
}

// ssh -G, DNS, ssh-agent and libssh2's login all block, and cannot be interrupted. So each host
// gets a detached thread. With libssh2 it carries the connection, until we close our end of the
// stream.
void AgentProcess::start_ssh(const std::string& script, Ends ends) {
  const auto run_ssh = [this, script](const SshProgram& ssh, const Ends& theirs) {
    const Words words =
        ssh_login_command(request_.route, ssh.settings, request_.deadline.remaining(), script);
    attempt([&] { start_remote_shell(words, ssh.environment, theirs); });
  };
  const auto conclude = [this](const SshOutcome& outcome) {
    std::visit(Overloaded{[this](const ExitStatus& status) { handlers_.on_exit(status); },
                          [this](const StartFailure& failure) { handlers_.on_failure(failure); }},
               outcome);
  };
  auto log_in = [run_ssh, conclude, script, post = post_, request = request_,
                 shared = std::make_shared<Ends>(std::move(ends))]() mutable {
    SshOutcome outcome;
    try {
      const SshProgram ssh = ask_ssh_program(request.route);
      return post([run_ssh, ssh, kept = std::move(shared)] { run_ssh(ssh, *kept); });
    } catch (const StartError&) {
      outcome = run_by_libssh2(request.route, login_command(script), request.deadline,
                               shared->stream, shared->errors);
    } catch (const Error& error) {
      outcome = explain_local_limit(error.what());
    }
    post([conclude, outcome, kept = std::move(shared)] { conclude(outcome); });
  };
  start_thread("hvd-ssh", std::move(log_in)).detach();
}

void AgentProcess::attempt(const Task& step) {
  try {
    step();
  } catch (const StartError& error) {
    post_([this, status = error.exit_status()] { handlers_.on_exit(status); });
  } catch (const std::exception& error) {
    post_([this, failure = explain_local_limit(error.what())] { handlers_.on_failure(failure); });
  }
}

}  // namespace hvd::launcher
