// What the ranks run, and the environment that each of them gets.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "common/environment.h"
#include "launcher/plan/layout.h"
#include "launcher/plan/options.h"

namespace hvd::launcher {

// How the ranks reach the rendezvous server.
struct Meeting {
  std::string address;
  std::uint16_t port = 0;
  std::string interface;
  std::string secret;
};

// The part that all ranks share.
struct Program {
  std::vector<std::string> command;
  std::string directory;
  Environment::Variables variables;
  Environment::Variables assigned;  // These beat everything, even the variables of a rank.

  bool operator==(const Program&) const = default;
};

// `inherited`, then what options export, then the assignments before the command.
Environment user_environment(const Options& options, Environment inherited);

Program plan_program(const Options& options, const Environment& inherited, std::string directory,
                     const Meeting& meeting);

// Runs on the rank's host, since only that knows its `cores`.
Environment rank_environment(const Program& program, const HostLayout& host, const Placement& place,
                             int cores);

}  // namespace hvd::launcher
