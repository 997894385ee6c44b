// One end of a TLS 1.3 connection. It does no I/O: its owner carries the bytes.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <variant>

#include "common/descriptor.h"
#include "net/key_pair.h"
#include "net/secret.h"

namespace hvd {

// Each end has a key pair, and accepts only the peer whose key has this fingerprint.
struct PinnedKeys {
  KeyPair own;
  std::string peer_fingerprint;
};

// How both ends prove who they are. A secret becomes a pre-shared key. Either way they also
// exchange one-time keys, so a recording stays unreadable even to someone who learns the secret.
using Credentials = std::variant<Secret, PinnedKeys>;

class Tls {
 public:
  enum class Role : std::uint8_t { kClient, kServer };

  // A client has output at once.
  Tls(Role role, Credentials credentials);
  Tls(Tls&&) noexcept;
  Tls& operator=(Tls&&) noexcept;
  ~Tls();

  // Takes bytes from the peer, and returns the plain text that they complete. Throws an Error of
  // kind kProtocol if the peer is refused, refuses us, or sends anything altered. The output may
  // then hold an alert for the peer.
  std::string receive(std::string_view bytes);
  // The text is held back until the peer has proved who it is.
  void send(std::string_view text);
  // Returns the bytes to carry to the peer. Both calls above may produce some.
  std::string take_output();

  bool is_established() const;

 private:
  class State;
  std::unique_ptr<State> state_;
};

// A connected socket, and the established TLS that all its bytes must pass through.
struct EncryptedSocket {
  Descriptor socket;
  Tls tls;
};

}  // namespace hvd
