// Sends a tensor from one GPU to another through NCCL. The two ranks agree on their connection:
//
//   sender -> receiver   the description, and an offer with the sender's device
//   receiver -> sender   a proposed turn in the launch order; or a refusal, and the bytes follow
//   sender -> receiver   the turn, and an NCCL id if they have no communicator yet; or no turn, and
//                        the bytes follow
//
// If no receive is posted yet, the receiver buffers the message on its GPU. So here too a send
// never waits for its receive.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <utility>

#include "net/blocking_io.h"
#include "runtime/gpu/gpu_context.h"
#include "runtime/point_to_point/receive_queue.h"

namespace hvd {

// There is one for each connection, and only that connection's thread uses it.
class GpuTransfer {
 public:
  // Called before this rank promises to launch. It throws if the rank is leaving. Otherwise the
  // rank cannot leave until the result is destroyed, since the peer's kernel would wait for ever.
  using Promise = std::function<Registration()>;

  GpuTransfer(GpuContext& context, const BlockingStream& stream, int peer, Promise promise);

  void send(Operation& operation);

  // Call it after reading the description of a GPU tensor. `receive` is the matching receive, or
  // null. Returns false if the bytes follow on the connection. Otherwise NCCL delivers them to
  // `receive`, or else to `buffered`.
  bool receive(const Description& sent, Operation* receive,
               std::optional<BufferedMessage>& buffered);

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
  const BlockingStream* stream_;
  int peer_;
  Promise promise_;
  std::map<int, GpuProfile> profiles_;  // Our own, by device.
  std::map<Devices, Link> links_;
};

}  // namespace hvd
