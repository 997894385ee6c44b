// The messages between a rank and the rendezvous server. Each is one frame.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "common/variables.h"
#include "rendezvous/health/heartbeat.h"
#include "rendezvous/timeline/writer.h"

namespace hvd {

// Far above the largest message, the welcome of a job with 65,536 hosts.
inline constexpr std::size_t kMaxRendezvousFrame = std::size_t{32} << 20;

// ---- From a rank ----

struct Join {
  int rank = 0;  // In an elastic job, the launcher's number for the process.
  int size = 1;
  std::string host;
  // Readable text, which must be the same on every rank.
  std::string shared_settings;
  // If only some of the launched ranks form the job, those ranks in order. Otherwise empty.
  std::vector<int> members;
  Limits limits;
  bool is_elastic = false;
  int local_rank = 0;  // Only in an elastic job.
};
// The sender has waited this long for its Welcome. All waiting ranks are told who is missing.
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
// Answered by a Value after `quorum` votes. It holds the first objection, or is empty if all
// agreed.
struct Vote {
  std::string key;
  int quorum = 1;
  std::string objection;
};
struct ReportFailure {
  std::string cause;
  std::vector<int> unconnected;  // The ranks that the sender could not connect to.
};
// Announces the departure, as Leave does, for a rank that stays connected until its GPUs have
// finished.
struct Depart {
  std::string progress;
};
// Answered by a LeaveAck.
struct Leave {
  // How many rounds the rank finished, in the runtime's own encoding.
  std::string progress;
};
// Answers a Ping.
struct Heartbeat {
  Activity activity;
  bool lacks_descriptors = false;  // The rank cannot open another file or socket.
  Usage usage;
};
// Sent by the first member of a new process set.
struct DeclareSet {
  int id = 0;
  std::vector<int> ranks;
};
// Sent by the first member of a process set that every member has closed.
struct ForgetSet {
  DeclareSet set;
  std::string key_prefix;  // Of its entries in the store.
};
// This peer has acknowledged nothing for the length of the silence limit.
struct ReportBrokenLink {
  int peer = 0;
};
// Names the first operation that failed because the generation had ended.
struct ReportInterruption {
  std::string operation;
};
// The sender holds the state of an elastic job. Sent at its first sync and its first commit.
struct ReportState {
  bool has_committed = false;
};
// Answers AskStacks.
struct Stacks {
  std::string text;
};
// The launcher prints the first warning on each topic, and repeats it at the end of the job.
struct Warning {
  std::string topic;
  std::string text;
};
// Asks which members of a process set have not started the operation with this key. Answered by a
// Value with their ranks, once they have all sent a newer heartbeat or are overdue.
struct AskMissing {
  std::string answer_key;
  int process_set = 0;
  std::uint64_t key = 0;
};
// An agent's only message. The open connection then shows each end whether the other's host is up,
// and the launcher when an outage has ended.
struct AgentHello {
  int host = 0;
  int silence_seconds = 0;
};
// Answered by an empty Value, once the file is opened, closed or up to date.
struct ControlTimeline {
  std::string answer_key;
  TimelineRequest request;
};
// Sent before a Heartbeat or a Leave, and in answer to a SetRecording.
struct TimelineEvents {
  TimelineBatch batch;
  std::uint64_t serial = 0;  // Of the SetRecording that it answers, if any.
};
// Answered by a ClockReading.
struct ReadClock {
  std::uint64_t sent = 0;
};
using RankMessage =
    std::variant<Join, TimeOut, Put, Get, Vote, ReportFailure, Leave, Heartbeat, DeclareSet,
                 ReportBrokenLink, ReportInterruption, ReportState, Stacks, AgentHello, Depart,
                 Warning, ForgetSet, AskMissing, ControlTimeline, TimelineEvents, ReadClock>;

// ---- From the server ----

// Sent to all when the last rank has joined.
struct Welcome {
  std::uint64_t generation = 0;
  std::vector<std::string> host_names;  // In the order of their lowest ranks.
  std::vector<int> host_of_rank;        // Indices into host_names.
  int rank = 0;                         // The receiver's rank.
  // Only in an elastic job, where a process keeps its local rank when its rank changes.
  std::vector<int> local_ranks;
};
struct Value {
  std::string key;
  std::string value;
};
// The first departure ends the generation. Later ones are sent only if their progress differs, or
// a vote is open.
struct PeerLeft {
  int rank = 0;
  std::string progress;
};
struct JobFailed {
  std::string cause;
};
struct LeaveAck {};
struct Ping {};
struct AskStacks {};
// If the elastic job formed a new generation now, it would have other members.
struct HostsChanged {
  bool has_removals = false;
  bool has_additions = false;
};
// Sent instead of a Welcome to a worker that the job no longer uses.
struct Dismissed {
  std::string reason;
};
// Starts or stops the recording of timeline events.
struct SetRecording {
  bool is_on = false;
  bool marks_cycles = false;
  std::uint64_t serial = 0;  // Zero if the server waits for no answer.
};
struct ClockReading {
  std::uint64_t sent = 0;  // Copied from the request.
  std::uint64_t time = 0;
};
using ServerMessage = std::variant<Welcome, Value, PeerLeft, JobFailed, LeaveAck, Ping, AskStacks,
                                   HostsChanged, Dismissed, SetRecording, ClockReading>;

std::string encode(const RankMessage& message);
std::string encode(const ServerMessage& message);
RankMessage decode_rank_message(std::string_view frame);
ServerMessage decode_server_message(std::string_view frame);

// "rank 2 on node1"
std::string describe_rank(int rank, std::string_view host);
// The error for a second process that joins with the same rank.
std::string duplicate_rank_error(int rank);

}  // namespace hvd
