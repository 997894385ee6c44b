#include "net/handshake.h"

#include <fmt/core.h>
#include <sys/socket.h>

#include <array>
#include <utility>

#include "common/error.h"
#include "common/scope_exit.h"

namespace hvd {
namespace {

constexpr std::string_view kMagic = "HVD!";
// A TLS record starts with its type, a version, and the big-endian length of the rest.
constexpr std::size_t kRecordHeaderBytes = 5;
// Several times what either end sends, so that a stranger cannot make us keep much.
constexpr std::size_t kMaxHandshakeBytes = 8192;

// This checks even a partial greeting, since another kind of server may send less and then wait.
void check_greeting(std::string_view start) {
  if (!kMagic.starts_with(start.substr(0, kMagic.size()))) {
    throw Error(ErrorKind::kProtocol, "the other end does not speak Roundel's protocol");
  }
  if (start.size() <= kMagic.size()) return;
  const auto version = static_cast<std::uint8_t>(start[kMagic.size()]);
  if (version != kProtocolVersion) {
    throw Error(ErrorKind::kProtocol,
                fmt::format("the other end speaks protocol version {}, and this one {}; install "
                            "the same version of Roundel for the launcher and for every rank",
                            version, kProtocolVersion));
  }
}

}  // namespace

std::string make_greeting() { return std::string(kMagic) + static_cast<char>(kProtocolVersion); }

Handshake::Handshake(Tls::Role role, Credentials credentials, std::string listener_address)
    : role_(role),
      credentials_(std::move(credentials)),
      listener_address_(std::move(listener_address)),
      frames_(kMaxHandshakeBytes) {
  if (role_ == Tls::Role::kClient) send_frame(listener_address_);
}

std::size_t Handshake::wanted_bytes() const {
  if (!was_greeted_) return kGreetingBytes - input_.size();
  if (input_.size() < kRecordHeaderBytes) return kRecordHeaderBytes - input_.size();
  const auto digit = [this](std::size_t at) { return static_cast<std::uint8_t>(input_[at]); };
  return kRecordHeaderBytes + (std::size_t{digit(3)} << 8 | digit(4)) - input_.size();
}

void Handshake::receive(std::string_view bytes) {
  input_ += bytes;
  total_bytes_ += bytes.size();
  if (!was_greeted_) {
    check_greeting(input_);
    was_greeted_ = input_.size() == kGreetingBytes;
    if (was_greeted_) input_.clear();
  } else if (total_bytes_ + wanted_bytes() > kMaxHandshakeBytes) {
    throw Error(ErrorKind::kProtocol, "the other end's handshake is too long");
  } else if (wanted_bytes() == 0) {
    receive_record();
  }
}

void Handshake::receive_record() {
  frames_.feed(tls().receive(std::exchange(input_, {})));
  if (const auto frame = frames_.next()) judge(*frame);
}

void Handshake::judge(std::string_view frame) {
  std::string refusal(frame);
  if (role_ == Tls::Role::kServer) {
    refusal = frame == listener_address_
                  ? ""
                  : fmt::format(
                        "the connection to '{}' arrived at '{}', so a relay or a forwarded "
                        "port lies between the two ends",
                        frame, listener_address_);
    send_frame(refusal);
  }
  if (!refusal.empty()) throw Error(ErrorKind::kProtocol, refusal);
  is_done_ = true;
}

void Handshake::send_frame(std::string_view payload) {
  std::string frame;
  append_frame(frame, payload);
  tls().send(frame);
}

std::string Handshake::take_output() {
  return std::exchange(output_, {}) + (tls_ ? tls_->take_output() : "");
}

Tls Handshake::take_tls() { return std::move(tls()); }

// A listener sets TLS up only for a caller that has greeted it, so that silent ones cost little.
Tls& Handshake::tls() { return tls_ ? *tls_ : tls_.emplace(role_, credentials_); }

bool advance_handshake(Handshake& handshake, int socket) {
  // A new socket always has room for these few bytes, and a dead one fails its next read.
  const ScopeExit answer([&] {
    const std::string output = handshake.take_output();
    if (!output.empty()) ::send(socket, output.data(), output.size(), MSG_NOSIGNAL | MSG_DONTWAIT);
  });
  std::array<char, kMaxHandshakeBytes> bytes;
  while (!handshake.is_done()) {
    const ssize_t count = ::recv(socket, bytes.data(), handshake.wanted_bytes(), MSG_DONTWAIT);
    if (count <= 0) return count < 0 && (errno == EAGAIN || errno == EINTR);
    handshake.receive({bytes.data(), static_cast<std::size_t>(count)});
  }
  return true;
}

}  // namespace hvd
