// Negotiation rounds over Gloo: recursive doubling, with messages merged at every hop.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "backends/gloo/hypercube.h"
#include "backends/gloo/mesh.h"
#include "backends/rounds.h"

namespace hvd {

// Waits have no deadline, and cargo is not carried.
class GlooRounds final : public Rounds {
 public:
  GlooRounds(Mesh& mesh, const Hypercube& cube, MergeMessages merge);

  void begin(std::string_view message, std::string_view cargo, bool peers_may_sleep) override;
  const RoundResult* await_end(Deadline deadline) override;
  bool await_peer(Deadline deadline) override;
  void wake() override { mesh_->wake(); }

 private:
  // Gloo needs a receive's room before the length is known. What does not fit follows separately.
  static constexpr std::size_t kInboxBytes = 16384;

  enum class Arrival : std::uint8_t { kNone, kMerge, kReplace };

  // The transfers come last, so that they are destroyed before the memory that they use.
  struct Hop {
    int peer;
    bool sends;
    Arrival arrival;
    std::string outbox;
    std::vector<std::byte> inbox;
    Transfer incoming;
    std::array<Transfer, 2> outgoing;
  };

  void open_inboxes();
  void send(Hop& hop);
  void absorb(Hop& hop);
  void finish();
  void open_doorbell();

  Mesh* mesh_;
  MergeMessages merge_;
  std::vector<Hop> hops_;
  std::size_t next_hop_ = 0;
  std::string merged_;
  RoundResult result_;

  // A sleeper cannot wait on all of its inboxes at once. So when there may be sleepers, each rank
  // that enters the round rings all of its neighbours, who wait on one buffer for any ring.
  std::vector<int> neighbours_;
  std::vector<std::byte> doorbell_room_;
  Transfer doorbell_;
  std::size_t rings_heard_ = 0;
  std::vector<Transfer> rings_sent_;
};

}  // namespace hvd
