// Negotiation rounds, in which every member sends one message and all receive the same result.
#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "backends/reduce/reduce.h"
#include "common/deadline.h"

namespace hvd {

// Combines the messages of two groups of ranks into one, so that traffic grows only with the
// logarithm of the job's size. Equal arguments must give equal bytes on every rank.
using MergeMessages = std::function<std::string(std::string_view lower, std::string_view upper)>;

// The input of a small allreduce that is sent along with a round, in case all members have the same
// one.
struct Cargo {
  std::string_view bytes;  // At most Traits::max_cargo.
  Reduction reduction;
};

struct RoundResult {
  // Together they cover every member once: host by host, in rank order. Some may have been merged.
  std::vector<std::string_view> messages;
  // The reduced payloads, with the same bits as an allreduce if all members asked for the same
  // reduction. It is empty on all members unless all sent the same number of bytes.
  std::string_view cargo;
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
  virtual void begin(std::string_view message, const Cargo& cargo, bool peers_may_sleep) = 0;

  // The result is valid until the next round or transfer. Null if woken or past the deadline.
  virtual const RoundResult* await_end(Deadline deadline) = 0;

  // Waits between rounds. Returns true when a peer has begun the next, and false if woken or past
  // the deadline.
  virtual bool await_peer(Deadline deadline) = 0;

  // Makes the current wait, or else the next one that would block, return early.
  virtual void wake() = 0;
};

}  // namespace hvd
