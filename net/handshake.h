// How both ends of a new connection prove who they are. It takes two round trips.
//
//   caller -> listener   greeting, and TLS 1.3's ClientHello
//   listener -> caller   greeting, and the listener's part of the TLS handshake
//   caller -> listener   the end of the TLS handshake; inside TLS, a frame with the dialled address
//   listener -> caller   inside TLS, a frame that is empty, or says why the caller is refused
//
// The address binds a connection that goes on in the clear to its proof. A relay listens at another
// address than the listener, and cannot alter what the caller states. A connection that stays
// encrypted states none, since a relay can neither read nor alter it. So it also works through a
// forwarded port.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "net/frame.h"
#include "net/tls.h"

namespace hvd {

// The version of all messages between our processes, and of the layout of shared memory.
inline constexpr std::uint8_t kProtocolVersion = 14;

// A greeting is "HVD!" and the protocol version. That never changes, so that any two versions can
// tell that they differ.
inline constexpr std::size_t kGreetingBytes = 5;
std::string make_greeting();

enum class AfterHandshake : std::uint8_t { kClear, kEncrypted };

// One end of the handshake. It does no I/O.
class Handshake {
 public:
  // The caller is TLS's client. `listener_address` is the listener's address as this end sees it,
  // or empty for a connection that stays encrypted.
  Handshake(Tls::Role role, Credentials credentials, std::string listener_address);

  // The most bytes to read next. It never reaches past the end of the handshake.
  std::size_t wanted_bytes() const;
  // Throws an Error of kind kProtocol if either end refuses the other. The output may then hold a
  // last word for the peer.
  void receive(std::string_view bytes);
  // Returns the bytes to carry to the peer. There are some from the start.
  std::string take_output();

  bool was_greeted() const { return was_greeted_; }
  bool is_done() const { return is_done_; }
  // For a connection that stays encrypted, once the handshake is done and its output is taken.
  Tls take_tls();

 private:
  void receive_record();
  void judge(std::string_view frame);
  void send_frame(std::string_view payload);
  Tls& tls();

  Tls::Role role_;
  Credentials credentials_;
  std::string listener_address_;
  std::optional<Tls> tls_;
  std::string output_ = make_greeting();
  std::string input_;  // The part of the greeting or of a TLS record that has arrived.
  FrameDecoder frames_;
  std::size_t total_bytes_ = 0;
  bool was_greeted_ = false;
  bool is_done_ = false;
};

// Carries the handshake's bytes over a socket, as far as that goes without blocking. Returns false
// if the peer has hung up, and throws what Handshake::receive() throws.
bool advance_handshake(Handshake& handshake, int socket);

}  // namespace hvd
