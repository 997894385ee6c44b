// Adapts Gloo's TCP transport: a device whose thread sleeps while idle, and pairs on our own
// sockets.
#pragma once

#include <gloo/transport/tcp/pair.h>

#include <functional>
#include <memory>
#include <string>

#include "common/descriptor.h"

namespace gloo::transport::tcp {
class Context;
class Device;
}  // namespace gloo::transport::tcp

namespace hvd {

// It must outlive its contexts. Gloo's exceptions propagate to the caller.
class GlooDevice {
 public:
  // `address` is this host's. It is used only if the host lacks the usual loopback network.
  explicit GlooDevice(const std::string& address);
  GlooDevice(const GlooDevice&) = delete;
  GlooDevice& operator=(const GlooDevice&) = delete;
  ~GlooDevice();

  std::shared_ptr<gloo::transport::tcp::Context> create_context(int rank, int size);
  gloo::transport::tcp::Device& native() const { return *device_; }

  // Wakes Gloo's thread. Call it before closing a connection, since Gloo waits for that thread's
  // next wake-up.
  void hurry();

 private:
  class Ticker;

  std::unique_ptr<Ticker> ticker_;
  std::shared_ptr<gloo::transport::tcp::Device> device_;
};

// A Gloo pair on a socket that we have authenticated. Gloo's own pairs accept whoever connects
// first.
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
