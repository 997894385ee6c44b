// Negotiation rounds over Gloo. They take the route of a small allreduce, with messages merged and
// cargo reduced at every hop.
#pragma once

#include <array>
#include <cstddef>
#include <string>
#include <vector>

#include "backends/gloo/mesh.h"
#include "backends/gloo/route.h"
#include "backends/rounds.h"

namespace hvd {

// Waits have no deadline.
class GlooRounds final : public Rounds {
 public:
  GlooRounds(Mesh& mesh, MergeMessages merge);

  void begin(std::string_view message, const Cargo& cargo, bool peers_may_sleep) override;
  const RoundResult* await_end(Deadline deadline) override;
  bool await_peer(Deadline deadline) override;
  void wake() override { mesh_->wake(); }

 private:
  // Gloo needs a receive's room before the length is known. What does not fit follows separately.
  static constexpr std::size_t kInboxBytes = 16384;

  // The transfers come last, so that they are destroyed before the memory that they use.
  struct Inbox {
    std::vector<std::byte> bytes;
    Transfer incoming;
  };
  struct Stop {
    Hop hop;
    std::string outbox;
    std::array<Inbox, 2> inboxes;  // For even and for odd rounds.
    std::array<Transfer, 2> outgoing;
  };

  void open_inboxes();
  void send(Stop& stop);
  void absorb(Stop& stop);
  void finish();
  void open_doorbell();

  Mesh* mesh_;
  MergeMessages merge_;
  std::vector<Stop> stops_;
  std::size_t round_ = 0;
  std::size_t next_stop_ = 0;
  std::string merged_;
  std::string cargo_;  // Reduced as far as `merged_` is merged.
  Reduction reduction_;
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
