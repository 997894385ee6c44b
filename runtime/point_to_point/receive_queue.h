// Matches the messages from one peer with this rank's receives. It is a state machine without I/O.
//
// They match by process set and name, and then in order.
#pragma once

#include <cstddef>
#include <list>
#include <memory>
#include <optional>

#include "backends/gpu/gpu_stream.h"
#include "runtime/negotiation/operation.h"

namespace hvd {

// A tensor that arrived before its receive was posted.
struct BufferedMessage {
  // Allocates room for it on the GPU of stream `on`, or without one on the host.
  explicit BufferedMessage(Description sent, std::shared_ptr<GpuStream> on = nullptr);
  // Copies the tensor of `send` to the host. This may wait for a GPU.
  static BufferedMessage copy_of(const Operation& send);

  Description description;
  std::size_t size;
  std::shared_ptr<GpuStream> stream;
  GpuMemory gpu_bytes;
  std::unique_ptr<std::byte[]> bytes;
};

class ReceiveQueue {
 public:
  // With this many bytes buffered, the sender must wait, unless a receive is pending.
  static constexpr std::size_t kCapacity = std::size_t{1} << 30;

  bool is_full() const { return stored_bytes_ >= kCapacity && receives_.empty(); }

  // Removes and returns the receive that matches `sent`, or null.
  Operation* claim_receive(const Description& sent);
  // Removes and returns the buffered message that matches `wanted`, if any.
  std::optional<BufferedMessage> claim_message(const Description& wanted);

  void keep(Operation& receive) { receives_.push_back(&receive); }
  void keep(BufferedMessage buffered);
  const std::list<Operation*>& receives() const { return receives_; }
  std::list<Operation*> take_receives();
  void drop_messages();

 private:
  std::list<Operation*> receives_;
  std::list<BufferedMessage> messages_;
  std::size_t stored_bytes_ = 0;
};

// Whether the receive has exactly the type and shape that was sent.
bool fits(const Description& sent, const Operation& receive);

// Copies the message into the receive's tensor, or sets the receive's error. This may wait for a
// GPU.
void deliver_message(const BufferedMessage& buffered, Operation& receive);

}  // namespace hvd
