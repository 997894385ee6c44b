// Gloo's TCP device, with a thread that rests while nothing happens.
#pragma once

#include <memory>
#include <string>

namespace gloo::transport::tcp {
class Context;
class Device;
}  // namespace gloo::transport::tcp

namespace hvd {

// It must outlive its contexts. Gloo's exceptions pass through.
class GlooDevice {
 public:
  // `address` is ours. It is used only on a host without the usual loopback network.
  explicit GlooDevice(const std::string& address);
  GlooDevice(const GlooDevice&) = delete;
  GlooDevice& operator=(const GlooDevice&) = delete;
  ~GlooDevice();

  std::shared_ptr<gloo::transport::tcp::Context> create_context(int rank, int size);
  gloo::transport::tcp::Device& native() const { return *device_; }

  // To close a connection, Gloo waits until its thread next wakes. Call this before each.
  void hurry();

 private:
  class Ticker;

  std::unique_ptr<Ticker> ticker_;
  std::shared_ptr<gloo::transport::tcp::Device> device_;
};

}  // namespace hvd
