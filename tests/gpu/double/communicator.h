// One rank's end of a simulated communicator, with the thread that connects it and transfers data.
#pragma once

#include <array>
#include <memory>
#include <optional>

#include "bootstrap.h"
#include "streams.h"

namespace simgpu {

inline constexpr auto kInvalidUsage = static_cast<nccl::Result>(5);
inline constexpr auto kInProgress = static_cast<nccl::Result>(7);

// The first fields of ncclConfig_t, which are all that NCCL 2.14 has.
struct Config {
  std::size_t size = sizeof(Config);
  unsigned magic = 0xcafebeef;
  unsigned version = 21400;
  int blocking = 0;
};

enum class Kind : int { kAllreduce, kReduce, kReducescatter, kAllgather, kBroadcast, kSend, kRecv };

// What the ranks must agree on.
struct Signature {
  Kind kind = Kind::kAllreduce;
  nccl::Type type = nccl::Type::kInt8;
  nccl::Op op = nccl::Op::kSum;
  int root = 0;
  std::uint64_t count = 0;
  std::uint64_t group_size = 0;  // Counts collectives only. NCCL plans a group's as a whole.

  bool operator==(const Signature&) const = default;
  bool is_collective() const { return kind != Kind::kSend && kind != Kind::kRecv; }
};

using Bytes = std::vector<std::byte>;

struct Message {
  Signature signature;
  Bytes payload;
};

class Communicator {
 public:
  // Set-up goes on in the background.
  Communicator(const nccl::UniqueId& id, int own_rank, int rank_count, int own_device, bool blocks);

  void post(int peer, const Signature& signature, const std::byte* payload, std::size_t bytes);
  // Returns the next message from a peer's collectives, sends or receives, as `kind` selects.
  std::optional<Message> take(int peer, Kind kind);
  bool has_sent_all() const;
  bool has_lost_a_peer() const { return has_lost_a_peer_; }

  // Only the first error is kept.
  void fail(nccl::Result result, const std::string& reason);
  // Releases the lock while it joins the communicator's thread.
  void close();

  const int rank;
  const int size;
  const int device;
  const bool is_blocking;
  bool is_connected = false;
  bool is_closed = false;
  nccl::Result error = nccl::Result::kSuccess;

  // A call is in progress on a non-blocking communicator until it has been polled this often.
  int polls_left = 0;
  std::function<void()> after_polls;
  std::thread::id calling_thread;  // The thread of the call in progress.
  std::optional<std::thread::id> grouping_thread;

  // NCCL runs a communicator's launches in their order, whichever streams they are on.
  std::uint64_t launches_queued = 0;
  std::uint64_t launches_finished = 0;
  std::map<const Stream*, std::uint64_t> last_steps;
  // For each launch that has sent nothing yet, a function that sends garbage in its place.
  std::deque<std::function<void()>> unstarted_launches;

 private:
  struct Header {
    Signature signature;
    std::uint64_t bytes;
  };
  struct Link {
    Descriptor socket;
    std::deque<Bytes> outbox;
    std::size_t sent = 0;  // Bytes sent of the first message in the outbox.
    Header header{};
    Bytes payload;
    std::size_t received = 0;  // Bytes received of the header and the payload together.
    std::array<std::deque<Message>, 3> inboxes;

    std::deque<Message>& inbox(Kind kind);
    // These return false once the peer has gone.
    bool send_some();
    bool receive_some();
  };

  void set_up(const nccl::UniqueId& id);
  void move_bytes();
  void lose_peer();

  std::vector<Link> links_;
  bool has_lost_a_peer_ = false;
  Descriptor wake_fd_;
  std::thread thread_;
};

std::map<nccl::Comm, std::shared_ptr<Communicator>>& live_communicators();
// For ncclGetLastError, which is not per communicator.
const char*& last_error();

}  // namespace simgpu
