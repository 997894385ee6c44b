// What a rank and the rendezvous server say to each other, one message per frame.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "common/variables.h"
#include "rendezvous/health/activity.h"

namespace hvd {

// Far above the largest message, the welcome of a job with 65,536 hosts.
inline constexpr std::size_t kMaxRendezvousFrame = std::size_t{32} << 20;

// ---- From a rank ----

// Each rank has its own silence limit. Those for stalls are rank 0's, and 0 means never.
struct Limits {
  int silence_seconds = kDefaultSilenceSeconds;
  int stall_warning_seconds = 0;
  int stall_shutdown_seconds = 0;
};
struct Join {
  int rank = 0;  // In an elastic job, the launcher's number for the process.
  int size = 1;
  std::string host;
  // Readable text, which must be the same on every rank.
  std::string shared_settings;
  // For a job within the launch: which of the launched ranks form it, in order. Else empty.
  std::vector<int> members;
  Limits limits;
  bool is_elastic = false;
  int local_rank = 0;  // Only in an elastic job.
};
// The sender has waited this long for its Welcome. All who wait are told who is missing.
struct TimeOut {
  int seconds = 0;
};
struct Put {
  std::string key;
  std::string value;
};
// Answered by a Value, once the key is there.
struct Get {
  std::string key;
};
// Answered by a Value after `quorum` votes: the first objection, or nothing if all agreed.
struct Vote {
  std::string key;
  int quorum = 1;
  std::string objection;
};
struct ReportFailure {
  std::string cause;
  std::vector<int> unconnected;  // Ranks with which the sender could make no connection.
};
// Tells the others what a Leave does, from a rank that stays until its GPUs have finished.
struct Depart {
  std::string progress;
};
// Answered by a Farewell.
struct Leave {
  // How far the rank got, in the runtime's own encoding.
  std::string progress;
};
// Answers a Ping.
struct Heartbeat {
  Activity activity;
};
// From a new process set's first member.
struct DeclareSet {
  int id = 0;
  std::vector<int> ranks;
};
// Nothing that was sent to this peer has been acknowledged for the silence limit.
struct ReportBrokenLink {
  int peer = 0;
};
// The first operation that failed because the generation had ended.
struct ReportInterruption {
  std::string operation;
};
// The sender holds the state of an elastic job. Sent once for each of the two in a generation.
struct ReportState {
  bool has_committed = false;
};
// Answers AskStacks.
struct Stacks {
  std::string text;
};
// For the launcher, which prints the first on each topic, and repeats it at the end.
struct Warning {
  std::string topic;
  std::string text;
};
// From an agent, and all that it says: the connection shows each end whether the other's host is
// up.
struct Attend {
  int host = 0;
  int silence_seconds = 0;
};
using RankMessage = std::variant<Join, TimeOut, Put, Get, Vote, ReportFailure, Leave, Heartbeat,
                                 DeclareSet, ReportBrokenLink, ReportInterruption, ReportState,
                                 Stacks, Attend, Depart, Warning>;

// ---- From the server ----

// Sent to all when the last rank has joined.
struct Welcome {
  std::uint64_t generation = 0;
  std::vector<std::string> host_names;  // In the order of their lowest ranks.
  std::vector<int> host_of_rank;        // Indices into host_names.
  int rank = 0;                         // The receiver's.
  // Only in an elastic job, where each process keeps its own whatever its rank becomes.
  std::vector<int> local_ranks;
};
struct Value {
  std::string key;
  std::string value;
};
// The first departure ends the generation. A later one is passed on only if its progress is news.
struct PeerLeft {
  int rank = 0;
  std::string progress;
};
struct JobFailed {
  std::string cause;
};
struct Farewell {};
struct Ping {};
struct AskStacks {};
// An elastic job would have other members, if it formed again.
struct HostsChanged {
  bool has_removals = false;
  bool has_additions = false;
};
// Comes instead of a Welcome.
struct Dismissed {
  std::string reason;
};
using ServerMessage = std::variant<Welcome, Value, PeerLeft, JobFailed, Farewell, Ping, AskStacks,
                                   HostsChanged, Dismissed>;

std::string encode(const RankMessage& message);
std::string encode(const ServerMessage& message);
RankMessage decode_rank_message(std::string_view frame);
ServerMessage decode_server_message(std::string_view frame);

// "rank 2 on node1"
std::string describe_rank(int rank, std::string_view host);
// For a second process that joins as the same one.
std::string refusal_of_twin(int rank);

}  // namespace hvd
