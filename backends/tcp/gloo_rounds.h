// Negotiation rounds over Gloo. They follow the schedule of a small allreduce, and every hop merges
// the messages and reduces the inline payload.
#pragma once

#include <cstddef>
#include <deque>
#include <memory>
#include <string>
#include <vector>

#include "backends/interface/backend.h"
#include "backends/tcp/mesh.h"
#include "backends/tcp/schedule.h"

namespace gloo {
class Context;
namespace transport {
class UnboundBuffer;
}
}  // namespace gloo

namespace hvd {

class GlooRounds final : public Rounds {
 public:
  GlooRounds(Mesh& mesh, MergeMessages merge);
  ~GlooRounds() override;

  void begin(std::string_view message, const InlinePayload& payload, bool peers_may_sleep) override;
  const RoundResult* await_end(Deadline deadline) override;
  bool await_peer(Deadline deadline) override;
  void wake() override;

 private:
  using Buffer = std::unique_ptr<gloo::transport::UnboundBuffer>;

  void begin_hop(const Hop& hop);
  bool await_packet(int peer, Deadline deadline);
  void absorb(const Hop& hop);
  bool await_ring(Deadline deadline);
  void send(int peer, std::uint64_t slot, std::string bytes);

  int rank_;
  MergeMessages merge_;
  std::vector<int> neighbours_;
  std::shared_ptr<gloo::Context> context_;
  Schedule hops_;

  std::size_t next_hop_ = 0;
  std::string merged_;
  std::string payload_;  // Reduced over the same ranks as `merged_`.
  Reduction reduction_;
  RoundResult result_;

  struct Outgoing {
    std::string bytes;
    Buffer buffer;
  };
  std::deque<Outgoing> outgoing_;

  std::string inbox_bytes_;
  Buffer inbox_;
  std::string packet_;  // What has arrived for the present hop.
  Buffer overflow_;

  // A round's first message may go to another rank than the one that sleeps. So when ranks may be
  // asleep, each rank that enters the round rings the doorbell of all its neighbours.
  Buffer doorbell_;
  bool is_doorbell_posted_ = false;
  std::vector<int> yet_to_ring_;
  bool expects_rings_ = false;
};

}  // namespace hvd
