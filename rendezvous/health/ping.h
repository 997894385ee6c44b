// Detects silence at both ends of a ping: the pinger tracks who has not answered, and the pinged
// end times out when the pings stop.
//
// A peer is pinged again only after it has answered. So pings never pile up in the socket of a
// process that is stopped.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <vector>

#include "common/deadline.h"

namespace asio {
class io_context;
}

namespace hvd {

// A silence is reported up to two periods late.
inline constexpr std::chrono::milliseconds kHeartbeatPeriod{500};

class PingTracker {
 public:
  using Id = std::uint64_t;

  void watch(Id id, Clock::duration limit) { watched_[id] = {.limit = limit}; }
  void forget(Id id) { watched_.erase(id); }
  void hear(Id id);
  // Call it when an outage has ended that held up the peer's answer, on a connection that cannot be
  // replaced. Neither the silence so far counts then, nor the time that TCP may wait to retransmit.
  void excuse(Id id);

  bool empty() const { return watched_.empty(); }
  // Whether any peer has answered its last ping. If none has, the whole job is probably suspended.
  bool has_answers() const;

  // Adds `elapsed` to the silence of each peer that owes an answer. Returns the others, to be
  // pinged.
  std::vector<Id> advance(Clock::duration elapsed);

  Clock::duration silence_of(Id id) const;
  std::vector<Id> expired() const;
  // Whether it has been silent for half its limit. A failure that follows is then due to the
  // silence.
  bool is_overdue(Id id) const;

 private:
  struct Entry {
    Clock::duration limit{};
    Clock::duration silence{};
    Clock::duration excused{};
    bool owes_answer = false;
  };

  std::map<Id, Entry> watched_;
};

// Reports a timeout when the server's pings stop arriving.
// Use it only on the thread that runs `loop`. Time in which this process is suspended does not
// count.
class PingTimeout {
 public:
  // After `limit`, calls `on_silence` four times a second until hear(). That may destroy this
  // object.
  PingTimeout(asio::io_context& loop, Clock::duration limit, std::function<void()> on_silence);
  PingTimeout(const PingTimeout&) = delete;
  PingTimeout& operator=(const PingTimeout&) = delete;
  ~PingTimeout();

  void hear();

 private:
  class State;
  std::shared_ptr<State> state_;
};

}  // namespace hvd
