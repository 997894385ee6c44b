// The interface of a CPU backend, which moves and reduces host memory between the members of one
// process set, and runs their negotiation rounds.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "backends/interface/spans.h"
#include "backends/reduce/reduce.h"
#include "common/deadline.h"
#include "common/error.h"
#include "common/wire.h"

namespace hvd {

// The collectives on untyped memory, which CPU backends and NCCL both implement.
// All members make the same calls in the same order. The output of an allreduce or a broadcast may
// be its input. Otherwise the two must not overlap.
class Collectives {
 public:
  Collectives() = default;
  Collectives(const Collectives&) = delete;
  Collectives& operator=(const Collectives&) = delete;
  virtual ~Collectives() = default;

  virtual void allreduce(const InputSpans& input, const OutputSpans& output,
                         const Reduction& reduction) = 0;
  // Member r gets the reduction of part r of the input.
  virtual void reducescatter(const InputSpans& input, const Partition& parts,
                             const OutputSpans& output, const Reduction& reduction) = 0;
  // Part r of the output is the input of member r.
  virtual void allgather(const InputSpans& input, const OutputSpans& output,
                         const Partition& parts) = 0;
  // Only the root's input is read.
  virtual void broadcast(const InputSpans& input, const OutputSpans& output, int root) = 0;
  // Part r of the input goes to member r, and part r of the output comes from it.
  virtual void alltoall(const InputSpans& input, const Partition& sent, const OutputSpans& output,
                        const Partition& received) = 0;
};

// Negotiation rounds, in which every member sends one message and all receive the same result.

// Combines the messages of two groups of ranks into one, so that traffic grows only with the
// logarithm of the job's size. Equal arguments must give equal bytes on every rank.
using MergeMessages = std::function<std::string(std::string_view lower, std::string_view upper)>;

// The input of a small allreduce that is sent along with a round, in case all members have the same
// one.
struct InlinePayload {
  std::string_view bytes;  // At most Traits::max_payload.
  Reduction reduction;
};

struct RoundResult {
  // Together they cover every member once: host by host, in rank order. Some may have been merged.
  std::vector<std::string_view> messages;
  // The reduced payloads, with the same bits as an allreduce if all members asked for the same
  // reduction. It is empty on all members unless all sent the same number of bytes.
  std::string_view payload;
};

// A round is resumable: it may be begun by one thread and ended by another, one at a time. Only
// wake() may be called from other threads meanwhile. No transfer may run inside a round.
class Rounds {
 public:
  Rounds() = default;
  Rounds(const Rounds&) = delete;
  Rounds& operator=(const Rounds&) = delete;
  virtual ~Rounds() = default;

  // Never waits. `peers_may_sleep` is the same on every member, and true if any of them might be in
  // await_peer().
  virtual void begin(std::string_view message, const InlinePayload& payload,
                     bool peers_may_sleep) = 0;

  // The result is valid until the next round or transfer. Null if woken or past the deadline.
  virtual const RoundResult* await_end(Deadline deadline) = 0;

  // Waits between rounds. Returns true when a peer has begun the next, and false if woken or past
  // the deadline.
  virtual bool await_peer(Deadline deadline) = 0;

  // Makes the current wait, or else the next one that would block, return early.
  virtual void wake() = 0;
};

// Three promises hold for every backend:
//  - One thread at a time drives it. Only abort() and rounds().wake() may come from others.
//  - A call that has returned or thrown no longer touches its buffers.
//  - The first error sticks. After it the backend can only be destroyed.
//
// Each call blocks until it is done. An element of a reduction depends on the inputs and the
// members' layout alone: not on its position, nor on the size of the call. So fusion and timing
// never change a bit.
class Backend : public Collectives {
 public:
  struct Traits {
    std::string_view name;
    // Whether a background thread can run without taking a core from training.
    bool has_spare_core = true;
    bool is_within_host = false;
    std::size_t max_payload = 0;
  };

  virtual Traits traits() const = 0;
  virtual Rounds& rounds() = 0;

  // Sets whether the driving thread may spin for a moment before it sleeps.
  virtual void allow_spinning(bool /*allowed*/) {}

  // Makes the current wait, and every later one, throw `cause`. A call whose peers have all arrived
  // does not wait, and may still succeed.
  virtual void abort(const Error& cause) = 0;
};

// Helpers for the backends' implementations of rounds.

// Up to this size, it is cheaper for every rank to sum everything than to take a second step.
inline constexpr std::size_t kMaxInlinePayload = 4096;

inline const std::byte* bytes_of(std::string_view text) {
  return reinterpret_cast<const std::byte*>(text.data());
}

inline std::byte* writable_bytes_of(std::string& text) {
  return reinterpret_cast<std::byte*>(text.data());
}

// An inline payload and a negotiation message, encoded as one string.
struct RoundPacket {
  static RoundPacket read(std::string_view bytes) {
    WireReader reader(bytes);
    const std::string_view payload = reader.text();
    return {payload, reader.rest()};
  }
  void append_to(std::string& bytes) const {
    WireWriter(bytes).text(payload);
    bytes += message;
  }

  std::string_view payload;
  std::string_view message;
};

}  // namespace hvd
