// The protocol between `horovodrun --status` and a running launcher.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <tuple>
#include <vector>

#include "net/endpoint.h"
#include "rendezvous/health/usage_table.h"

namespace hvd::launcher {

inline constexpr std::size_t kMaxStatusFrame = std::size_t{1} << 30;

struct WaitStatus {
  std::string operation;
  std::uint64_t milliseconds = 0;
  std::vector<int> missing_ranks;  // The first few.
  int missing_count = 0;
};

struct RankStatus {
  int rank = 0;
  int tag = 0;  // The tag of its output.
  std::string host;
  int pid = 0;  // 0 until it has started.
  std::string state;
  std::uint64_t finished_count = 0;
  std::vector<std::string> last_finished;  // Oldest first.
  std::uint64_t pending_count = 0;
  std::vector<WaitStatus> waits;
  std::uint64_t awaited_milliseconds = 0;
  std::string stacks;
  UsageTotals recent;
};

// Tells a job from the user's others.
struct JobIdentity {
  std::string token;             // Random, and no secret.
  std::vector<std::string> ids;  // What --job accepts. The first one is shown.
  std::string host;              // Of its launcher.
  int pid = 0;
};

inline auto fields_of(JobIdentity& it) { return std::tie(it.token, it.ids, it.host, it.pid); }
inline std::string id_of(const JobIdentity& job) { return job.ids.empty() ? "" : job.ids.front(); }

struct JobStatus {
  JobIdentity identity;
  std::vector<std::string> command;
  std::uint64_t milliseconds = 0;
  std::vector<RankStatus> ranks;
  std::string deadlock;

  // The rank that others waited for longest, or null if none was ever seen waiting.
  const RankStatus* most_awaited() const;
};

std::string encode(const JobStatus& status);
// Throws an Error of kind kProtocol.
JobStatus decode_job_status(std::string_view frame);

// Each launcher listens on an abstract Unix socket. Any user can connect to such a socket or take
// such a name, so each end asks the kernel for the other's user id. For other hosts it also listens
// on a TCP port, which status_registry.h describes.

// The request is one frame, which is empty or holds this text.
inline constexpr std::string_view kAskForStacks = "stacks";

Endpoint status_socket_of(const std::string& token);
// The tokens of this user's launchers on this host, which other users could forge.
std::vector<std::string> list_local_tokens();

}  // namespace hvd::launcher
