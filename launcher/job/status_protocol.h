// The protocol between `horovodrun --status` and a running launcher.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "common/descriptor.h"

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
};

struct JobStatus {
  int pid = 0;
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

std::string format_as_table(const JobStatus& status, bool with_stacks);
std::string format_as_json(const std::vector<JobStatus>& jobs, bool with_stacks);

// Each launcher listens on an abstract Unix socket. Any user can connect to such a socket or take
// such a name, so each end asks the kernel for the other's user id.

// The request is one frame, which is empty or holds this text.
inline constexpr std::string_view kAskForStacks = "stacks";

Descriptor listen_for_status_requests();
// The socket names of this user's launchers, which other users could forge.
std::vector<std::string> list_status_sockets();

}  // namespace hvd::launcher
