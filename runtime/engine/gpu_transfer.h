// Sends a tensor from one GPU to another through NCCL. The two ranks agree on their pipe:
//
//   sender -> receiver   the envelope, and an offer with the sender's device
//   receiver -> sender   a proposed turn in the launch order; or a refusal, and the bytes follow
//   sender -> receiver   the turn, and an NCCL id if they have no communicator yet; or no turn, and
//                        the bytes follow
//
// If no receive is posted yet, the receiver buffers the message on its GPU. So here too a send
// never waits for its receive.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <utility>

#include "backends/point_to_point/request.h"
#include "runtime/gpu/gpu_context.h"

namespace hvd {

class GpuTransfer final : public DeviceTransport {
 public:
  GpuTransfer(GpuContext& context, Pipe& pipe, int peer, Promise promise);

  void send(Request& request) override;
  bool receive(const Envelope& sent, Request* request,
               std::optional<BufferedMessage>& buffered) override;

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
  Pipe* pipe_;
  int peer_;
  Promise promise_;
  std::map<int, GpuProfile> profiles_;  // Our own, by device.
  std::map<Devices, Link> links_;
};

}  // namespace hvd
