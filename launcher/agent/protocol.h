// What the launcher and an agent say to each other, one message per frame.
//
// Both ends always read, so an order or an exit never waits behind data. Data is bounded by
// permission instead: output by Credit, and input by InputTaken.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <variant>

#include "launcher/output/stream.h"
#include "launcher/plan/program.h"
#include "launcher/system/exit_status.h"

namespace hvd::launcher {

// Well above what Linux lets a command line and an environment be.
inline constexpr std::size_t kMaxAgentFrame = std::size_t{64} << 20;
// The most data in one Input or Output: the default capacity of a pipe.
inline constexpr std::size_t kChunkBytes = std::size_t{64} << 10;
// The credit that an agent starts with, for each stream.
inline constexpr int kOutputWindow = 512 << 10;

namespace order {

// Comes first, and once.
struct Start {
  Program program;
  HostLayout host;
};
struct Signal {
  int rank = 0;
  int signal = 0;
  bool to_group = false;  // As a terminal would, or else to the rank's own process alone.
};
// SIGKILL for every process of the job.
struct KillAll {};
// For rank 0. No bytes mean the end of the input.
struct Input {
  std::string bytes;
};
struct Credit {
  Stream stream = Stream::kStdout;
  int bytes = 0;
};

}  // namespace order

namespace report {

struct Started {
  int rank = 0;
  int pid = 0;
};
struct Output {
  int rank = 0;
  Stream stream = Stream::kStdout;
  std::string bytes;
};
// Rank 0's pipe has taken the last Input, so the next may come.
struct InputTaken {};
// Follows all that the rank itself wrote.
struct Exited {
  int rank = 0;
  ExitStatus status;
};
// The last message: no process of the job is left on the host.
struct Finished {
  std::string error;  // Why the agent gave up, if it did.
};

}  // namespace report

using Order =
    std::variant<order::Start, order::Signal, order::KillAll, order::Input, order::Credit>;
using Report = std::variant<report::Started, report::Output, report::InputTaken, report::Exited,
                            report::Finished>;

std::string encode(const Order& order);
std::string encode(const Report& report);

// Both throw an Error of kind kProtocol.
Order decode_order(std::string_view frame);
Report decode_report(std::string_view frame);

}  // namespace hvd::launcher
