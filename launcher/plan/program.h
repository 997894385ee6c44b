// Builds the command and the environment of each rank.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "common/environment.h"
#include "launcher/plan/layout.h"
#include "launcher/plan/options.h"

namespace hvd::launcher {

// How the ranks reach the rendezvous server.
struct ServerContact {
  std::string address;
  std::uint16_t port = 0;
  std::string interface;  // Empty unless the name is the same on every host.
  std::string secret;
};

// What all ranks have in common.
struct Program {
  std::vector<std::string> command;
  std::string directory;
  Environment::Variables variables;
  Environment::Variables assigned;  // These override all other variables, even the rank's own.
  bool is_remote = false;           // If so, `variables` are added to the agent's own environment.

  bool operator==(const Program&) const = default;
};

// `inherited`, overridden by what options export, and then by the assignments before the command.
Environment user_environment(const Options& options, Environment inherited);

Program plan_program(const Options& options, const Environment& inherited, std::string directory,
                     const ServerContact& server);

// Whether a variable describes the local host, and so must not be sent to other hosts.
bool stays_on_its_host(std::string_view name);
// Removes the variables that stay on this host, unless they were assigned before the command.
Program for_another_host(Program program);
// The program as the agent runs it, given the agent's `own` environment.
Program on_this_host(Program program, const Environment& own);

// The value of --bind-to. By default, ranks are bound to cores only if OpenMP binds their threads.
Binding choose_binding(const Options& options, const Environment& environment);

// Runs in the agent, since only it knows the host's number of `cores`.
Environment rank_environment(const Program& program, const HostLayout& host, const Placement& place,
                             int cores);

// Sets torchrun's variables, by which the ranks of a torch.distributed script find each other.

inline constexpr std::string_view kTorchrunVariable = "HOROVOD_TORCHRUN_VARIABLES";

// Whether the ranks get these variables. Those of an elastic job do not, since their ranks change.
bool has_torchrun_variables(const Options& options, const Environment& environment);

// The values that are known only once rank 0's host is ready.
struct TorchrunPlace {
  std::string master_address;
  std::uint16_t master_port = 0;
  int host = 0;
  int host_count = 0;
  bool is_on_one_machine = false;
};

// Runs in the launcher. Keeps a MASTER_ADDR or MASTER_PORT that the user has set.
void add_torchrun_place(Program& program, const Options& options, const TorchrunPlace& place);

// Runs in the agent. It also removes the variables of an outer launcher, even in an elastic job.
void add_torchrun_rank(Environment& environment, const HostLayout& host, const Placement& place);

// Runs last in the agent. If the command is Apptainer, tells it to pass on the job's variables even
// with --cleanenv, where every rank would otherwise train alone. Any other command may be a wrapper
// that changes those variables before it runs Apptainer. It passes on only the size, so that init
// raises.
void add_container_variables(Environment& environment, const Program& program);

}  // namespace hvd::launcher
