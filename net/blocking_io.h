// Reads and writes on a socket that block the calling thread.
#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <string_view>

#include "common/deadline.h"
#include "common/descriptor.h"

namespace hvd {

// These four throw an Error of kind kTransport when `wait_limit` runs out.
// `events` are those of poll(2).
void await_socket(const Descriptor& socket, short events, const WaitLimit& wait_limit);
// Returns false if the peer has closed the connection.
bool send_all(const Descriptor& socket, std::string_view bytes, const WaitLimit& wait_limit);
// Returns between one and `max_size` bytes, or none if the peer has closed the connection.
std::string receive_some(const Descriptor& socket, std::size_t max_size,
                         const WaitLimit& wait_limit);
// Returns fewer than `size` bytes only if the peer has closed the connection.
std::string receive_exactly(const Descriptor& socket, std::size_t size,
                            const WaitLimit& wait_limit);

// Passes a copy of `descriptor` over a Unix socket. If this fails, the receiver finds the socket
// closed and reports that.
void send_descriptor(const Descriptor& socket, int descriptor);
Descriptor receive_descriptor(const Descriptor& socket, const WaitLimit& wait_limit);

// A socket without time limits, whose calls another thread can interrupt. At EOF, or after
// break_off(), they throw an Error of kind kTransport.
class BlockingStream {
 public:
  explicit BlockingStream(Descriptor socket);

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
