// Negotiation rounds in shared memory: one step, after which every rank reads every message.
#pragma once

#include <string>
#include <vector>

#include "backends/rounds.h"
#include "backends/shm/lockstep.h"

namespace hvd {

class ShmRounds final : public Rounds {
 public:
  explicit ShmRounds(Lockstep& lockstep) : lockstep_(&lockstep) {}

  std::size_t max_cargo() const;

  void begin(std::string_view message, const Cargo& cargo, bool peers_may_sleep) override;
  const RoundResult* await_end(Deadline deadline) override;
  bool await_peer(Deadline deadline) override { return lockstep_->await_any_next(deadline); }
  void wake() override { lockstep_->wake(); }

 private:
  std::size_t room_for_message(std::size_t cargo_bytes) const;
  void fetch_overflow();

  Lockstep* lockstep_;
  RoundResult result_;
  Reduction reduction_;
  std::vector<const std::byte*> operands_;
  std::string sum_;
  // For messages that do not fit a slot.
  std::string own_overflow_;
  std::vector<std::size_t> missing_bytes_;
  std::vector<std::string> assembled_;
};

}  // namespace hvd
