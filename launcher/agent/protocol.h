// What the launcher and an agent say to each other, one message per frame.
//
// A worker is one process of the job. Its number is its rank, unless the job is elastic.
//
// Both ends always read, so an order or an exit never waits behind data. Data is bounded by
// permission instead: output by Credit, and input by InputTaken.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "launcher/output/stream.h"
#include "launcher/plan/mpi_world.h"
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

// Comes first. Nothing follows until the agent is Ready.
struct Meet {
  std::vector<std::string> addresses;  // Of the rendezvous server.
  std::uint16_t port = 0;
  std::string secret;
  std::uint64_t limit_milliseconds = 0;
  bool is_same_machine = false;
  int host = 0;  // The launcher's number for it.
  int silence_seconds = 0;
};
struct Recruit {
  int worker = 0;
  int local_rank = 0;

  bool operator==(const Recruit&) const = default;
};
// Comes second: once, or in an elastic job any number of times.
struct Start {
  Program program;
  HostLayout host;
  Binding binding = Binding::kNone;
  // Into how many shares the machine's cores are divided, and which is that of local rank 0.
  int share_count = 0;
  int first_share = 0;
  bool is_scheduled = false;  // Then a signal that the agent gets has reached its ranks too.
  // In an elastic job only these of the host's ranks start, and the agent stays until Retire.
  std::vector<Recruit> recruits;
  MpiWorld mpi_world;
};
// No more ranks will start.
struct Retire {};
// Comes instead of Start, for --check-hosts. The hosts form a job, each as one rank.
struct Inspect {
  Program program;
  std::string host_name;
  int position = 0;
  int host_count = 0;
  std::string address;
  std::uint16_t port = 0;
  std::string secret;
  int limit_seconds = 0;  // For each wait.
};
struct Signal {
  int worker = 0;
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
// The answer shows that the agent is alive, and has carried out all earlier orders.
struct Ping {
  std::uint64_t serial = 0;
};
// Every rank has entered the fence. The data is that of all MpiFences, joined.
struct MpiRelease {
  std::string data;
};

}  // namespace order

namespace report {

struct Ready {
  std::string address;           // The one of Meet that works from this host.
  std::string error;             // If none does, what was tried.
  std::string own_address;       // The agent's end of that way.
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
// Rank 0's pipe has taken the last Input, so the next may come.
struct InputTaken {};
// Follows all that the rank itself wrote.
struct Exited {
  int worker = 0;
  ExitStatus status;
};
// Somebody, such as a scheduler, sent this to the keeper.
struct Signalled {
  int signal = 0;
};
struct Pong {
  std::uint64_t serial = 0;
  std::vector<int> stopped_workers;  // By a signal.
};
// These two answer Inspect.
struct Inspected {
  std::string directory_error;
  std::string command_path;
  std::string command_error;
};
struct Measured {
  std::string interface;
  std::string address;
  // To the next host. 0 if there is no other.
  std::uint64_t round_trip_nanoseconds = 0;
  std::uint64_t bits_per_second = 0;
  std::string error;
};
// These five come only if ranks use MPI themselves.
struct MpiEntered {
  int worker = 0;
};
// So many more ranks wait for an MpiRelease.
struct MpiFence {
  int rank_count = 0;
  std::string data;
};
struct MpiFinalized {
  int worker = 0;
};
// This one stops at the agent, which ends the rank and says why in its Exited.
struct MpiAborted {
  int worker = 0;
  int code = 0;
};
// The agent has hung up on its MPI library.
struct MpiFailed {
  int worker = 0;
  std::string error;
};
// The last message: no process of the job is left on the host.
struct Finished {
  std::string error;  // Why the agent gave up, if it did.
};

}  // namespace report

using Order =
    std::variant<order::Start, order::Signal, order::KillAll, order::Input, order::Credit,
                 order::Meet, order::Inspect, order::Ping, order::Retire, order::MpiRelease>;
using Report = std::variant<report::Started, report::Output, report::InputTaken, report::Exited,
                            report::Finished, report::Ready, report::Signalled, report::Inspected,
                            report::Measured, report::Pong, report::MpiEntered, report::MpiFence,
                            report::MpiFinalized, report::MpiAborted, report::MpiFailed>;

std::string encode(const Order& order);
std::string encode(const Report& report);

// Both throw an Error of kind kProtocol.
Order decode_order(std::string_view frame);
Report decode_report(std::string_view frame);

}  // namespace hvd::launcher
