// Authenticated Gloo connections to the peers that a rank needs, with waits that can be
// interrupted. Only this file and gloo_transport.h use Gloo directly.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "backends/interface/first_error.h"
#include "backends/interface/group.h"
#include "common/descriptor.h"

namespace gloo::transport {
class UnboundBuffer;
namespace tcp {
class Context;
}
}  // namespace gloo::transport

namespace hvd {

class GlooDevice;

// Sends and receives match in order, for each peer and tag.
struct Tag {
  enum Kind : std::uint8_t { kData, kRound, kRoundOverflow, kDoorbell, kFirstHop };

  Tag(Kind kind) : slot(kind) {}  // NOLINT(google-explicit-constructor)
  static Tag of_hop(std::size_t index) {
    Tag tag(kFirstHop);
    tag.slot += index;
    return tag;
  }

  std::uint64_t slot;
};

// A send or receive in flight. Once it is destroyed, its memory is no longer touched.
class Transfer {
 public:
  Transfer();
  Transfer(Transfer&&) noexcept;
  Transfer& operator=(Transfer&&) noexcept;
  ~Transfer();

  explicit operator bool() const { return buffer_ != nullptr; }

 private:
  friend class Mesh;

  std::unique_ptr<gloo::transport::UnboundBuffer> buffer_;
  bool is_send_ = false;
  int peer_ = -1;  // Negative if there are several peers.
};

// Only one thread at a time may drive it, and must block SIGPIPE. Any thread may call wake() and
// abort(). Gloo's errors become Errors of kind kTransport.
class Mesh {
 public:
  explicit Mesh(Group group);
  Mesh(const Mesh&) = delete;
  Mesh& operator=(const Mesh&) = delete;
  ~Mesh();

  const Group& group() const { return group_; }

  // Connects to those of `peers` that are not yet connected. Each of them must call it with us,
  // however late.
  void connect(const std::vector<int>& peers, const InterruptCheck& check);

  Transfer send(int peer, Tag tag, std::span<const std::byte> bytes);
  // The message may be shorter than `room`.
  Transfer receive(int peer, Tag tag, std::span<std::byte> room);
  // Receives one byte from each peer into `room`. Each arrival completes one wait, in any order.
  Transfer receive_from_each(const std::vector<int>& peers, Tag tag, std::span<std::byte> room);

  void await(const Transfer& transfer) { wait(transfer, false); }
  // False if woken; the wait can then be resumed.
  bool await_unless_woken(const Transfer& transfer) { return wait(transfer, true); }

  // Sends and receives with the data tag, and blocks. Both sides skip empty spans.
  void exchange(int to, std::span<const std::byte> bytes, int from, std::span<std::byte> room);

  void wake();
  void abort(const Error& cause);

 private:
  template <typename Action>
  auto guarded(int peer, Action action);
  void open_context();
  std::string address_key(int callee, int caller) const;
  void add_pair(int peer, Descriptor socket);
  Transfer prepare(int peer, std::span<const std::byte> memory, bool is_send);
  bool wait(const Transfer& transfer, bool is_wakeable);
  void interrupt_wait();

  Group group_;
  std::unique_ptr<GlooDevice> device_;
  std::shared_ptr<gloo::transport::tcp::Context> context_;
  FirstError aborted_;

  std::mutex mutex_;  // Guards the members below.
  const Transfer* awaited_ = nullptr;
  bool woken_ = false;
};

}  // namespace hvd
