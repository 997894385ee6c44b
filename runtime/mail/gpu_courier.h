// Carries a message from one GPU to another through NCCL, as its two ranks agree on their stream.
//
//   sender -> receiver   the description, and an offer with its device
//   receiver -> sender   a refusal, and the bytes follow on the stream; or a proposed turn
//   sender -> receiver   the turn, and an id if they have no communicator yet; or no turn, and the
//                        bytes follow
//
// The receiver takes a message even if no receive waits for it yet, into a letter on its GPU. So
// here too a send never waits for its receive.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <utility>

#include "runtime/gpu/gpu_context.h"
#include "runtime/mail/mailbox.h"
#include "runtime/mail/stream.h"

namespace hvd {

// There is one for each connection, and only that connection's thread uses it.
class GpuCourier {
 public:
  // Called before this rank promises to launch. It throws if the rank is leaving. Otherwise the
  // rank cannot leave until the result is destroyed, since the peer's kernel would wait for ever.
  using Promise = std::function<Registration()>;

  GpuCourier(GpuContext& context, const Stream& stream, int peer, Promise promise);

  void send(Operation& operation);

  // Call it after reading the description of a GPU tensor. `receive` is the matching receive, or
  // null. Returns false if the bytes follow on the connection. Otherwise NCCL delivers them to
  // `receive`, or else to `buffered`.
  bool receive(const Description& sent, Operation* receive, std::optional<Letter>& letter);

 private:
  using Devices = std::pair<int, int>;  // The sender's device, and the receiver's.

  struct Link {
    std::shared_ptr<GpuStream> stream;
    std::shared_ptr<Communicator> communicator;  // Created at the first launch.
  };

  const GpuProfile& profile_of(Gpu& gpu);
  Link& link_for(Devices devices, Gpu& own);
  void launch(Link& link, const nccl::UniqueId& id, const NcclCall& call, Wait wait, GpuUse* use);

  GpuContext* context_;
  const Stream* stream_;
  int peer_;
  Promise promise_;
  std::map<int, GpuProfile> profiles_;  // Our own, by device.
  std::map<Devices, Link> links_;
};

}  // namespace hvd
