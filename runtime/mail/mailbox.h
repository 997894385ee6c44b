// Matches what one peer has sent with this rank's receives, as a state machine without I/O.
//
// They match by process set and name, and among equals by their order.
#pragma once

#include <cstddef>
#include <list>
#include <memory>
#include <optional>

#include "backends/gpu/gpu_stream.h"
#include "runtime/operation.h"

namespace hvd {

// A tensor that came before its receive.
struct Letter {
  // With room for it on the GPU of that stream, or else on the host.
  explicit Letter(Description sent, std::shared_ptr<GpuStream> on = nullptr);
  // A copy of what `send` sends, on the host. That waits for a GPU.
  static Letter copy_of(const Operation& send);

  Description description;
  std::size_t size;
  std::shared_ptr<GpuStream> stream;
  GpuMemory gpu_bytes;
  std::unique_ptr<std::byte[]> bytes;
};

class Mailbox {
 public:
  // Above this a sender has to wait, unless a receive does.
  static constexpr std::size_t kCapacity = std::size_t{1} << 30;

  bool is_full() const { return stored_bytes_ >= kCapacity && receives_.empty(); }

  // Takes the receive that `sent` is for off the list. Null if there is none.
  Operation* claim_receive(const Description& sent);
  // Likewise for a letter.
  std::optional<Letter> claim_letter(const Description& wanted);

  void keep(Operation& receive) { receives_.push_back(&receive); }
  void keep(Letter letter);
  const std::list<Operation*>& receives() const { return receives_; }
  std::list<Operation*> take_receives();
  void drop_letters();

 private:
  std::list<Operation*> receives_;
  std::list<Letter> letters_;
  std::size_t stored_bytes_ = 0;
};

// Whether the receive has room for just what was sent.
bool fits(const Description& sent, const Operation& receive);

// Copies the letter into the receive's tensor, or else gives the receive an error. It may wait for
// a GPU.
void open_letter(const Letter& letter, Operation& receive);

}  // namespace hvd
