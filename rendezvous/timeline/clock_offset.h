// Estimates how far the server's clock is from this host's, from round trips, as NTP does.
#pragma once

#include <cstdint>

namespace hvd {

// All times are results of to_timestamp().
class ClockOffset {
 public:
  // The server read `server_time` between our `sent` and `received`.
  void add_sample(std::uint64_t sent, std::uint64_t server_time, std::uint64_t received) {
    // Clocks drift apart, so a sample's error grows by 1 µs in this many.
    constexpr std::uint64_t kDriftPeriod = 50'000;
    const std::uint64_t error = (received - sent) / 2;
    if (has_sample_ && error > error_ + ((received - taken_at_) / kDriftPeriod)) return;
    has_sample_ = true;
    error_ = error;
    taken_at_ = received;
    // On the server's own host, zero is exact.
    const bool may_be_same_clock = sent <= server_time && server_time <= received;
    offset_ = may_be_same_clock ? 0 : server_time - (sent + error);
  }

  bool is_known() const { return has_sample_; }
  // Adding it, modulo 2^64, turns our times into the server's.
  std::uint64_t value() const { return offset_; }

 private:
  bool has_sample_ = false;
  std::uint64_t offset_ = 0;
  std::uint64_t error_ = 0;
  std::uint64_t taken_at_ = 0;
};

}  // namespace hvd
