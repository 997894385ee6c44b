// Negotiation rounds over Gloo. They follow the schedule of a small allreduce, and every hop merges
// the messages and reduces the inline payload.
#pragma once

#include <array>
#include <cstddef>
#include <string>
#include <vector>

#include "backends/gloo/mesh.h"
#include "backends/gloo/schedule.h"
#include "backends/interface/backend.h"

namespace hvd {

// Its waits ignore the deadline.
class GlooRounds final : public Rounds {
 public:
  GlooRounds(Mesh& mesh, MergeMessages merge);

  void begin(std::string_view message, const InlinePayload& payload, bool peers_may_sleep) override;
  const RoundResult* await_end(Deadline deadline) override;
  bool await_peer(Deadline deadline) override;
  void wake() override { mesh_->wake(); }

 private:
  // Gloo needs a receive buffer before the length is known. What does not fit is sent separately.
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
  std::string payload_;  // Reduced over the same ranks as `merged_`.
  Reduction reduction_;
  RoundResult result_;

  // A sleeping rank cannot wait on all its inboxes at once. So when ranks may be asleep, each rank
  // that enters the round sends a doorbell byte to all its neighbours, which wait for any of those
  // on one buffer.
  std::vector<int> neighbours_;
  std::vector<std::byte> doorbell_room_;
  Transfer doorbell_;
  std::size_t rings_heard_ = 0;
  std::vector<Transfer> rings_sent_;
};

}  // namespace hvd
