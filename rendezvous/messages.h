// What a rank and the rendezvous server say to each other, one message per frame.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

namespace hvd {

// Far above the largest message, the welcome of a job with 65,536 hosts.
inline constexpr std::size_t kMaxRendezvousFrame = std::size_t{32} << 20;

// ---- From a rank ----

struct Join {
  int rank = 0;
  int size = 1;
  std::string host;
  // Readable text, which must be the same on every rank.
  std::string shared_settings;
  // For a job within the launch: which of the launched ranks form it, in order. Else empty.
  std::vector<int> members;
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
};
// Answered by a Farewell.
struct Leave {
  // How far the rank got, in the runtime's own encoding.
  std::string progress;
};
using RankMessage = std::variant<Join, TimeOut, Put, Get, Vote, ReportFailure, Leave>;

// ---- From the server ----

// Sent to all when the last rank has joined.
struct Welcome {
  std::uint64_t generation = 0;
  std::vector<std::string> host_names;  // In the order of their lowest ranks.
  std::vector<int> host_of_rank;        // Indices into host_names.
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
using ServerMessage = std::variant<Welcome, Value, PeerLeft, JobFailed, Farewell>;

std::string encode(const RankMessage& message);
std::string encode(const ServerMessage& message);
RankMessage decode_rank_message(std::string_view frame);
ServerMessage decode_server_message(std::string_view frame);

// "rank 2 on node1"
std::string describe_rank(int rank, std::string_view host);

}  // namespace hvd
