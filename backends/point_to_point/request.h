// What PointToPoint knows of a send or a receive. Its user adds the types and the GPUs.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "backends/interface/pipe.h"
#include "common/error.h"

namespace hvd {

// Describes a message, or the one that a receive expects.
struct Envelope {
  std::string tag;     // Messages from one peer match receives by their tag, and then in order.
  std::string format;  // A message fits a receive only if these are equal.
  std::uint64_t size = 0;
  bool is_on_device = false;
};

// A message that could not go straight into a receive.
struct BufferedMessage {
  // Allocates room on the host.
  explicit BufferedMessage(Envelope sent)
      : envelope(std::move(sent)),
        bytes(std::make_unique_for_overwrite<std::byte[]>(envelope.size)) {}
  BufferedMessage(Envelope sent, std::shared_ptr<void> room)
      : envelope(std::move(sent)), on_device(std::move(room)) {}

  std::span<std::byte> on_host() const { return {bytes.get(), envelope.size}; }

  Envelope envelope;
  std::unique_ptr<std::byte[]> bytes;
  std::shared_ptr<void> on_device;  // Instead of `bytes`. It comes from a DeviceTransport.
  std::uint64_t arrival = 0;        // Orders the messages of different peers.
};

class Request {
 public:
  struct Terms {
    bool is_send = false;
    int peer = 0;  // A member of the group.
    Envelope envelope;
    // These have the envelope's size. Only a DeviceTransport touches them if they are on a device.
    const std::byte* input = nullptr;
    std::byte* output = nullptr;
    // If there are any, the receive takes a message from any peer, and ignores `peer`. It fails
    // once none of these can send it one.
    std::vector<int> senders;
  };

  explicit Request(Terms terms) : terms_(std::move(terms)) {}
  Request(const Request&) = delete;
  Request& operator=(const Request&) = delete;
  virtual ~Request() = default;

  const Terms& terms() const { return terms_; }
  bool fits(const Envelope& sent) const {
    return sent.format == terms_.envelope.format && sent.size == terms_.envelope.size;
  }

  // Tells a receive from any peer whose message it gets. It runs under the mutex of PointToPoint.
  virtual void note_sender(int /*peer*/) {}

  // Tells that the peer no longer holds the request up, and its bytes now move. A message that is
  // copied at once may finish without this. It runs under that mutex too.
  virtual void note_transfer() {}

  // These two may wait for a device. The first copies a send's message to the host.
  virtual BufferedMessage copy() const = 0;
  // Copies the message into a receive, or notes why that fails, as when it does not fit.
  virtual void deliver(const BufferedMessage& message) noexcept = 0;

  // The last call. It runs under the mutex of PointToPoint. `error` is null if the peer is well.
  virtual void finish(const Error* error) = 0;

  std::uint64_t posting = 0;  // Orders the receives that wait in different queues.

 private:
  Terms terms_;
};

// Moves the messages of one pipe that are on a device. Only that pipe's thread uses it. Both calls
// follow the envelope, and may use the pipe to agree on another way.
class DeviceTransport {
 public:
  // Called before this rank promises the peer some work on a device. It throws if the rank is
  // leaving. Otherwise the rank cannot leave until the result is destroyed, since the peer's device
  // would wait for ever.
  using Promise = std::function<Registration()>;
  using Factory = std::function<std::unique_ptr<DeviceTransport>(Pipe&, int peer, Promise)>;

  DeviceTransport() = default;
  DeviceTransport(const DeviceTransport&) = delete;
  DeviceTransport& operator=(const DeviceTransport&) = delete;
  virtual ~DeviceTransport() = default;

  virtual void send(Request& request) = 0;
  // The message goes into `request`, the matching receive, or without one into `buffered`. Returns
  // false if send() writes the bytes to the pipe instead, and they have yet to be read.
  virtual bool receive(const Envelope& sent, Request* request,
                       std::optional<BufferedMessage>& buffered) = 0;
};

}  // namespace hvd
