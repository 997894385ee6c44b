// What the ranks run, and the environment that each of them gets.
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
struct Meeting {
  std::string address;
  std::uint16_t port = 0;
  std::string interface;  // Empty unless one name suits every host.
  std::string secret;
};

// The part that all ranks share.
struct Program {
  std::vector<std::string> command;
  std::string directory;
  Environment::Variables variables;
  Environment::Variables assigned;  // These beat everything, even the variables of a rank.
  bool is_remote = false;  // Then `variables` are added to those that the agent has on its host.

  bool operator==(const Program&) const = default;
};

// `inherited`, then what options export, then the assignments before the command.
Environment user_environment(const Options& options, Environment inherited);

Program plan_program(const Options& options, const Environment& inherited, std::string directory,
                     const Meeting& meeting);

// Whether a variable describes the host or the shell that it is set on, and would be wrong
// elsewhere.
bool stays_on_its_host(std::string_view name);
// Without those variables, unless they were assigned before the command.
Program for_another_host(Program program);
// What the agent runs, given its `own` variables.
Program on_this_host(Program program, const Environment& own);

// What --bind-to says. Without it, ranks whose OpenMP would bind its threads get cores of their
// own.
Binding choose_binding(const Options& options, const Environment& environment);

// Runs on the rank's host, since only that knows its `cores`.
Environment rank_environment(const Program& program, const HostLayout& host, const Placement& place,
                             int cores);

}  // namespace hvd::launcher
