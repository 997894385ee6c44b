// A Gloo pair on a socket that we connected. Gloo's own way takes whoever connects first.
#pragma once

#include <gloo/transport/tcp/pair.h>

#include <functional>

#include "common/descriptor.h"

namespace hvd {

class AdoptedPair final : public gloo::transport::tcp::Pair {
 public:
  AdoptedPair(gloo::transport::tcp::Context& context, gloo::transport::tcp::Device& device,
              int peer);
  // Closes gracefully. close() would reset the connection instead, and discard what a slower peer
  // has yet to receive.
  ~AdoptedPair() override;

  // Both are called once, with the pair locked. The descriptor is open from the first until the
  // second returns. That may run on Gloo's thread, which closes a connection that has ended.
  struct Observer {
    std::function<void(int socket)> on_open;
    std::function<void(int socket)> on_closing;
  };
  void adopt(Descriptor socket, Observer observer);

 private:
  void handleEvents(int events) override;
  void changeState(state next) noexcept override;

  Observer observer_;
};

}  // namespace hvd
