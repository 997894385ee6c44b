// A byte stream that can move to a fresh TCP connection without losing a byte.
//
// After an outage, TCP waits about as long again before it retransmits, and older kernels offer no
// way to hurry it. A fresh connection has no such backoff. So each end keeps a copy of the bytes
// that the other's kernel has not acknowledged, and the two resume like this:
//
//   caller   pauses, and sends a hello that names the stream
//   callee   pauses, empties the old connection, and sends how many bytes it has received in all
//   caller   empties the old connection, and sends its own count
//
// Each then sends again what lies beyond the other's count. A paused end discards no copy, so it
// has all of that. The first connection of a stream is made in the same way, with counts of zero.
#pragma once

#include <poll.h>

#include <array>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "common/deadline.h"
#include "common/descriptor.h"
#include "common/error.h"

namespace hvd {

// The bytes of an outgoing stream that may have to be sent again. Offsets count from its start.
class ReplayBuffer {
 public:
  static constexpr std::size_t kBlockBytes = std::size_t{64} << 10;

  std::uint64_t begin() const { return begin_; }
  std::uint64_t end() const { return end_; }

  // How many bytes can be appended without another block.
  std::size_t room() const { return begin_ + blocks_.size() * kBlockBytes - end_; }
  void append(std::span<const std::byte> bytes);
  // The bytes from `offset` to the end of their block.
  std::span<std::byte> at(std::uint64_t offset) const;
  void discard_before(std::uint64_t offset);
  // Like discard_before(), but also frees all memory that it can.
  void shrink(std::uint64_t offset);

 private:
  using Block = std::unique_ptr<std::array<std::byte, kBlockBytes>>;

  std::deque<Block> blocks_;
  std::vector<Block> spare_;
  std::uint64_t begin_ = 0;  // Of the first block.
  std::uint64_t end_ = 0;
};

// Any thread may call any method. Its owner reads and writes, and a Connector keeps it connected.
class ResumableSocket {
 public:
  explicit ResumableSocket(std::chrono::seconds silence_limit) : silence_limit_(silence_limit) {}

  // ---- For the owner. Only close() blocks. ----

  // `notify` is called, with the socket locked, whenever another thread changes what
  // poll_request() returns.
  void on_change(std::function<void()> notify);

  // Copies the bytes, which flush() then sends.
  void append(std::span<const std::byte> bytes);
  // Returns whether the kernel has taken everything. Throws if the connection is broken.
  bool flush();
  // Makes the kernel take no more while it has about this much that it cannot send yet.
  void limit_unsent(std::size_t bytes);

  // Returns the number of bytes read, which is zero if none has arrived or has_ended(). Throws if
  // the connection is broken.
  std::size_t read(std::span<std::byte> room);

  // The argument for poll(2), given the events that the owner wants. POLLOUT is added while there
  // is something to flush. If `revents` is not zero, the owner need not wait.
  pollfd poll_request(short events) const;

  // As measured when the connection was made, so without the queues that our own data builds.
  Clock::duration round_trip() const;
  bool has_connected() const;
  // Whether it has connected, or is just getting its first connection.
  bool has_started() const;
  // Whether the peer has closed the stream, and all its bytes have been read.
  bool has_ended() const;

  // The peer sees the end after what was flushed. Unlike close(), this lets the stream resume.
  void end_writing();
  // Waits until the peer's kernel has what was flushed, since only an open stream can resume. It
  // gives up unless `may_wait`, or after the silence limit without progress, and then returns
  // false.
  bool close(const std::function<bool()>& may_wait);

  // ---- For whoever keeps it connected ----

  // How long the link has certainly carried none of our packets, or none of our data.
  std::chrono::milliseconds silence();
  // Whether it is open, and an answer is overdue.
  bool suspects_outage() const;
  bool is_closed() const;
  // Whether the caller has hung up without sending anything.
  bool is_abandoned() const;
  // Frees the memory of bytes that have arrived, if nothing was sent since the last call.
  void tidy();

  // The caller's steps. Returns false if the callee does not know the stream any more. If this
  // throws, the stream stays paused until a later call succeeds.
  bool resume_as_caller(Descriptor fresh, std::string_view hello, const WaitLimit& wait_limit);
  // Goes back to the old connection, which still brings the last bytes of a callee that is gone.
  void stay_as_caller();
  // The callee's step. The caller numbers its attempts, so that one that arrives late is ignored.
  void resume_as_callee(Descriptor fresh, std::uint64_t attempt);
  // The callee's answer to a hello for a stream that it has closed.
  static void refuse(const Descriptor& fresh);
  // After either step, blocks until the lost bytes are on their way, since the owner may be busy.
  void catch_up(const WaitLimit& wait_limit);

  // Makes reads and writes throw `cause`.
  void fail(const Error& cause);

 private:
  using Lock = std::unique_lock<std::mutex>;
  enum class State : std::uint8_t { kPaused, kAwaitingCount, kFlowing, kClosed };

  bool flush_locked();
  void apply_unsent_limit();
  std::uint64_t acknowledged() const;
  std::size_t receive(std::span<std::byte> room);
  void set_state(State next);
  void switch_to(Descriptor fresh);
  void read_count();
  void replay_from(std::uint64_t offset);

  const std::chrono::seconds silence_limit_;

  mutable std::mutex mutex_;  // Guards the members below.
  Descriptor socket_;
  State state_ = State::kPaused;
  std::optional<Clock::time_point> paused_since_;  // Not set before the first connection.
  Clock::duration round_trip_{};
  bool has_flowed_ = false;
  std::uint64_t last_attempt_ = 0;
  std::string count_bytes_;
  std::function<void()> notify_;
  std::optional<Error> failure_;

  ReplayBuffer written_;
  std::uint64_t flushed_ = 0;   // The offset up to which the kernel has taken the bytes.
  std::uint64_t promised_ = 0;  // The offset at which flush() last returned true.
  std::uint64_t tidied_ = 0;
  // Since when the kernel has retransmitted in vain, on any connection, and what had arrived then.
  std::optional<Clock::time_point> stuck_since_;
  std::uint64_t stuck_at_ = 0;
  int most_unsent_ = 0;  // Zero leaves it to the kernel.
  bool has_ended_writing_ = false;

  std::uint64_t received_ = 0;  // The bytes taken from the kernel, including those in `unread_`.
  std::vector<std::byte> unread_;
  std::size_t unread_offset_ = 0;
  bool has_seen_end_ = false;
};

}  // namespace hvd
