// Gloo's TCP device, with its thread tamed: it preempts nobody, and rests while nothing happens.
#pragma once

#include <memory>
#include <string>

namespace gloo::transport {
class Context;
class Device;
}  // namespace gloo::transport

namespace hvd {

// It must outlive its contexts. Gloo's exceptions pass through.
class GlooDevice {
 public:
  explicit GlooDevice(const std::string& address);
  GlooDevice(const GlooDevice&) = delete;
  GlooDevice& operator=(const GlooDevice&) = delete;
  ~GlooDevice();

  std::shared_ptr<gloo::transport::Context> create_context(int rank, int size);

  // To open or close a connection, Gloo waits until its thread next wakes. Call this before each.
  void hurry();

 private:
  class Ticker;

  std::unique_ptr<Ticker> ticker_;
  std::shared_ptr<gloo::transport::Device> device_;
};

}  // namespace hvd
