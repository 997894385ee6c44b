// A send or a receive of one tensor, on the host or on a GPU.
#pragma once

#include <functional>
#include <memory>

#include "backends/gpu/gpu_stream.h"
#include "backends/point_to_point/request.h"
#include "runtime/negotiation/operation.h"

namespace hvd {

// What BufferedMessage::on_device points to.
struct GpuMessage {
  std::shared_ptr<GpuStream> stream;
  GpuMemory bytes;
};

// Its tag encodes a Description with the process set and name, and its format one with the tensor.
class TensorRequest final : public Request {
 public:
  TensorRequest(Operation& operation, int own_rank, std::function<void(const Error*)> on_finish);

  Operation& operation() const { return *operation_; }

  void note_sender(int peer) override;
  BufferedMessage copy() const override;
  void deliver(const BufferedMessage& message) noexcept override;
  void finish(const Error* error) override { on_finish_(error); }

 private:
  Error explain_mismatch(const Envelope& sent) const;

  Operation* operation_;
  int own_rank_;
  std::function<void(const Error*)> on_finish_;
};

// Every request of the runtime is a TensorRequest.
inline Operation& operation_of(const Request& request) {
  return static_cast<const TensorRequest&>(request).operation();
}

}  // namespace hvd
