// Blocking reads and writes on a socket, which another thread can interrupt.
#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <string_view>

#include "common/descriptor.h"

namespace hvd {

// At EOF, or after break_off(), calls throw an Error of kind kTransport.
class Stream {
 public:
  explicit Stream(Descriptor socket);

  // Writes `text` as a frame, and then the raw `bytes`.
  void write(std::string_view text, std::span<const std::byte> bytes = {}) const;
  void write_bytes(std::span<const std::byte> bytes) const { send(bytes, false); }
  std::string read_text() const;
  void read(std::span<std::byte> room) const;

  int socket() const { return socket_.get(); }
  bool has_ended() const;
  // Shuts the socket down, from any thread. Written data still arrives, and forked children cannot
  // keep it open.
  void break_off() const;

 private:
  void send(std::span<const std::byte> bytes, bool has_more) const;

  Descriptor socket_;
};

}  // namespace hvd
