// Adapts Gloo's TCP transport: a device whose thread sleeps while idle, and pairs on our own
// sockets.
#pragma once

#include <memory>
#include <string>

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

}  // namespace hvd
