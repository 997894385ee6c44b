// The messages between the launcher and an agent: orders and reports. Each is one frame.
//
// A worker is one process of the job. Its number is its rank, unless the job is elastic.
//
// Both ends always read, so an order or an exit never waits behind data. Instead, flow control
// bounds the data: Credit for output, and InputTaken for input.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "launcher/output/line_merger.h"
#include "launcher/plan/layout.h"
#include "launcher/plan/program.h"
#include "launcher/system/process.h"

namespace hvd::launcher {

// Well above what Linux lets a command line and an environment be.
inline constexpr std::size_t kMaxAgentFrame = std::size_t{64} << 20;
// The most data in one Input or Output: the default capacity of a pipe.
inline constexpr std::size_t kChunkBytes = std::size_t{64} << 10;
// The credit that an agent starts with, for each stream.
inline constexpr int kOutputWindow = 512 << 10;

namespace order {

// The first order: connect to the rendezvous server. No other follows until the agent is Ready.
struct Connect {
  std::vector<std::string> addresses;  // Of the rendezvous server.
  std::uint16_t port = 0;
  std::string secret;
  std::uint64_t limit_milliseconds = 0;
  bool is_same_machine = false;
  int host = 0;  // The launcher's number for the agent's host.
  int silence_seconds = 0;
  std::string port_range;  // Empty if the launcher has none.
};
struct NewWorker {
  int worker = 0;
  int local_rank = 0;

  bool operator==(const NewWorker&) const = default;
};
// The second order. In an elastic job it may be repeated.
struct Start {
  Program program;
  HostLayout host;
  Binding binding = Binding::kNone;
  // The machine's cores are divided into `share_count` shares, and local rank 0 gets `first_share`.
  int share_count = 0;
  int first_share = 0;
  bool is_scheduled = false;  // If so, a signal to the agent has reached its ranks too.
  // In an elastic job only these of the host's ranks start, and the agent stays until Retire.
  std::vector<NewWorker> new_workers;
  MpiWorld mpi_world;
  int input_worker = 0;  // The worker that gets the launcher's standard input.
  // How long the ranks may outlive the launcher once a scheduler has told their host to end.
  int preemption_seconds = 0;
};
// No more ranks will start.
struct Retire {};
// Replaces Start for --check-hosts. The hosts form a job in which each is one rank.
struct Inspect {
  Program program;
  std::string host_name;
  int position = 0;
  int host_count = 0;
  std::string address;
  std::uint16_t port = 0;
  std::string secret;
  int limit_seconds = 0;  // The limit of each wait.
};
struct Signal {
  int worker = 0;
  int signal = 0;
  bool to_group = false;  // To the whole process group, as a terminal does.
};
// SIGKILL for every process of the job.
struct KillAll {};
// Standard input for Start's `input_worker`. Empty `bytes` mean EOF.
struct Input {
  std::string bytes;
};
struct Credit {
  Stream stream = Stream::kStdout;
  int bytes = 0;
};
// The answer shows that the agent is alive, and has carried out all earlier orders.
struct Ping {
  std::uint64_t serial = 0;
  bool seeks_debuggers = false;  // This reads all of /proc, so it is set only if a rank is silent.
};
// Every rank has entered the MPI fence. `data` is the concatenated data of all MpiFences.
struct MpiRelease {
  std::string data;
};

// Answers Finished. A remote agent stays until then: if it left during an outage, nothing would
// show that its host is back, and its last reports could be lost.
struct Goodbye {};

}  // namespace order

namespace report {

struct Ready {
  std::string address;           // The address of the Connect order that works from this host.
  std::string error;             // If none works, what was tried.
  std::string own_address;       // The agent's own address on that connection.
  std::uint16_t spare_port = 0;  // Only on the first host.
};
struct Started {
  int worker = 0;
  int pid = 0;
};
struct Output {
  int worker = 0;
  Stream stream = Stream::kStdout;
  std::string bytes;
};
// The last Input has been written to the rank's pipe, so the launcher may send the next.
struct InputTaken {};
// Sent after all output that the rank itself wrote.
struct Exited {
  int worker = 0;
  ExitStatus status;
};
// The keeper received this signal, usually from a scheduler.
struct Signalled {
  int signal = 0;
};
struct Pong {
  std::uint64_t serial = 0;
  std::vector<int> stopped_workers;  // Those that a signal has stopped.
  std::vector<int> held_workers;     // Those of which a debugger has stopped a process.
  bool handles_sigterm = false;      // Whether any rank does.
};
// KillAll found no rank, but processes that the ranks had left behind.
struct LeftoversKilled {};
// These two answer Inspect.
struct Inspected {
  std::string directory_error;
  std::string command_path;
  std::string command_error;
};
struct Measured {
  std::string interface;
  std::string address;
  // Measured to the next host. 0 if there is only one host.
  std::uint64_t round_trip_nanoseconds = 0;
  std::uint64_t bits_per_second = 0;
  std::string error;
};
// The five MPI reports are sent only if the ranks use MPI themselves.
struct MpiEntered {
  int worker = 0;
};
// This many more ranks now wait for an MpiRelease.
struct MpiFence {
  int rank_count = 0;
  std::string data;
};
struct MpiFinalized {
  int worker = 0;
};
// The agent does not forward this one. It kills the rank, and gives the reason in Exited.
struct MpiAborted {
  int worker = 0;
  int code = 0;
};
// The agent has closed its connection to this worker's MPI library.
struct MpiFailed {
  int worker = 0;
  std::string error;
};
// The last message: no process of the job is left on the host.
struct Finished {
  std::string error;  // Why the agent gave up, if it did.
};

}  // namespace report

using Order = std::variant<order::Start, order::Signal, order::KillAll, order::Input, order::Credit,
                           order::Connect, order::Inspect, order::Ping, order::Retire,
                           order::MpiRelease, order::Goodbye>;
using Report = std::variant<report::Started, report::Output, report::InputTaken, report::Exited,
                            report::Finished, report::Ready, report::Signalled, report::Inspected,
                            report::Measured, report::Pong, report::MpiEntered, report::MpiFence,
                            report::MpiFinalized, report::MpiAborted, report::MpiFailed,
                            report::LeftoversKilled>;

std::string encode(const Order& order);
std::string encode(const Report& report);

// Both throw an Error of kind kProtocol.
Order decode_order(std::string_view frame);
Report decode_report(std::string_view frame);

}  // namespace hvd::launcher
