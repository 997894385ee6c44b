// A Gloo pair on a socket that we have authenticated. Gloo's own pairs accept whoever connects
// first.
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

  // Each is called once, with the pair locked. The descriptor is open from on_open until on_closing
  // returns. on_closing may run on Gloo's thread, which closes a connection that has ended.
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
