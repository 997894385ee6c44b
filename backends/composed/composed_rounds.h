// Runs a negotiation round in three stages: within each host, between the hosts' leaders, and back.
#pragma once

#include <atomic>
#include <cstdint>

#include "backends/composed/side_thread.h"
#include "backends/rounds.h"

namespace hvd {

// Its waits ignore the deadline.
class ComposedRounds final : public Rounds {
 public:
  // Only a host's leader has `between_hosts`.
  ComposedRounds(Rounds& within_host, Rounds* between_hosts, bool is_alone_on_host,
                 SideThread& side, MergeMessages merge);

  void begin(std::string_view message, const Cargo& cargo, bool peers_may_sleep) override;
  const RoundResult* await_end(Deadline deadline) override;
  bool await_peer(Deadline deadline) override;
  void wake() override;

 private:
  enum class Stage : std::uint8_t { kGathering, kTrading, kSharing };

  bool advance();
  bool await_peer_once();

  Rounds* within_;
  Rounds* between_;
  bool is_alone_;
  SideThread* side_;
  MergeMessages merge_;

  Stage stage_ = Stage::kGathering;
  bool peers_may_sleep_ = false;
  Reduction reduction_;
  RoundResult result_;
  // wake() wakes both stages, and one of them keeps a stale wake-up. This flag marks a real one.
  std::atomic<bool> woken_ = false;
};

}  // namespace hvd
