// Blocking reads and writes on a socket, which another thread can break off.
#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <string_view>

#include "common/descriptor.h"

namespace hvd {

// At its end, or once it is broken, a call throws an Error of kind kTransport.
class Stream {
 public:
  explicit Stream(Descriptor socket);

  // A text with its length before it, and then the bytes.
  void write(std::string_view text, std::span<const std::byte> bytes = {}) const;
  void write_bytes(std::span<const std::byte> bytes) const { send(bytes, false); }
  std::string read_text() const;
  void read(std::span<std::byte> room) const;

  int socket() const { return socket_.get(); }
  bool has_ended() const;
  // Any thread may call it. What was written still arrives, and forked children cannot delay that.
  void break_off() const;

 private:
  void send(std::span<const std::byte> bytes, bool has_more) const;

  Descriptor socket_;
};

}  // namespace hvd
