// A send or a receive of one tensor, on the host or on a GPU.
#pragma once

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
  // Both calls come under the mutex of PointToPoint.
  class Observer {
   public:
    virtual void note_transfer(Operation& operation) = 0;
    virtual void finish(Operation& operation, const Error* error) = 0;

   protected:
    ~Observer() = default;
  };

  TensorRequest(Operation& operation, int own_rank, Observer& observer);

  Operation& operation() const { return *operation_; }

  void note_sender(int peer) override;
  void note_transfer() override { observer_->note_transfer(*operation_); }
  BufferedMessage copy() const override;
  void deliver(const BufferedMessage& message) noexcept override;
  void finish(const Error* error) override { observer_->finish(*operation_, error); }

 private:
  Error explain_mismatch(const Envelope& sent) const;

  Operation* operation_;
  int own_rank_;
  Observer* observer_;
};

// Every request of the runtime is a TensorRequest.
inline Operation& operation_of(const Request& request) {
  return static_cast<const TensorRequest&>(request).operation();
}

}  // namespace hvd
