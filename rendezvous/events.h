// What the rendezvous server reports to the launcher or rank that runs it: events, and snapshots.
//
// A worker is a process, identified by the launcher's number for it. That number is its rank,
// unless the job is elastic or consists of a subset of the launched processes.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <variant>
#include <vector>

#include "common/log.h"
#include "rendezvous/health/usage_table.h"
#include "rendezvous/health/wait_table.h"
#include "rendezvous/messages.h"

namespace hvd {

enum class Fault : std::uint8_t {
  kGone,      // The server's owner reported its exit.
  kVanished,  // The worker's connection ended, though its process may live.
  kSilence,
  kLink,   // The link between the two workers is down.
  kStall,  // The workers are those who kept the others waiting. In a deadlock there are none.
  // The first worker reported the failure. It gets the error too, and may join the next generation.
  // Any further workers are those that it could not connect to.
  kReported,
};

namespace server_event {

// A worker of an elastic job has started, or stopped, waiting in init.
struct Arrived {
  int worker = 0;
};
struct Withdrew {
  int worker = 0;
};
struct Formed {
  std::vector<int> workers;  // By rank.
};
// The first failure of a generation.
struct Failed {
  Fault fault = Fault::kGone;
  std::string cause;
  std::vector<int> workers;
};
// The server is about to give up on this worker. An owner that knows why it is silent may call
// Server::rank_exited() first.
struct Silent {
  int worker = 0;
  int seconds = 0;
};
// The operation that a worker was in, or tried to start, when its generation ended.
struct Interrupted {
  int worker = 0;
  std::string operation;
};
struct HoldsState {
  int worker = 0;
  bool has_committed = false;
};
struct StacksReceived {
  int worker = 0;
  std::string text;
};
struct Notice {
  LogLevel level = LogLevel::kWarning;
  std::string text;
  std::string topic;  // If set, the server passes on only its first notice on this topic.
};

}  // namespace server_event

using ServerEvent = std::variant<server_event::Arrived, server_event::Withdrew,
                                 server_event::Formed, server_event::Failed, server_event::Silent,
                                 server_event::Interrupted, server_event::HoldsState,
                                 server_event::StacksReceived, server_event::Notice, Warning>;

using ConnectionId = std::uint64_t;

// How the server's state machines send messages and report events. Neither function calls back.
struct RendezvousCallbacks {
  std::function<void(ConnectionId to, const ServerMessage& message)> send;
  std::function<void(ServerEvent event)> report = [](const ServerEvent& /*event*/) {};
};

// A snapshot of what the rendezvous server knows about one worker.

struct WorkerState {
  enum class Stage : std::uint8_t { kInInit, kWorking, kWaiting, kLeft };

  Stage stage = Stage::kInInit;
  Clock::duration silence{};
  Clock::duration awaited{};
  std::uint64_t finished_count = 0;
  std::vector<std::string> last_finished;  // Oldest first.
  std::uint64_t pending_count = 0;
  std::vector<OpenOperation> open;  // The oldest few, with `waiting` left empty.
  UsageTotals recent;
};

struct WorkerStates {
  std::map<int, WorkerState> workers;  // Every worker that has ever called init.
  std::string deadlock;                // Empty unless the job is deadlocked.
};

}  // namespace hvd
