#include "rendezvous/dial.h"

#include <poll.h>

#include <optional>
#include <thread>

#include "common/error.h"
#include "rendezvous/handshake.h"

namespace hvd {
namespace {

// A gate drops members only when it is swamped, so dialling again at once would not help.
constexpr std::chrono::milliseconds kRedialDelay{20};

// Returns nothing while a Unix listener's backlog is full.
Descriptor connect_to(const Endpoint& endpoint, const Patience& patience) {
  Descriptor socket = endpoint.open_socket();
  const int code = try_connect(socket, endpoint, patience);
  if (code == EAGAIN) return {};
  if (code != 0) throw system_error("connect", code);
  return socket;
}

// Returns nothing if the other end hangs up first. `inspect` sees the bytes so far, and may throw.
std::optional<std::string> receive(const Descriptor& socket, std::size_t size,
                                   const Patience& patience,
                                   void (*inspect)(std::string_view) = nullptr) {
  std::string bytes(size, '\0');
  for (std::size_t received = 0; received < size;) {
    await_socket(socket, POLLIN, patience);
    const ssize_t count = ::recv(socket.get(), bytes.data() + received, size - received, 0);
    if (count < 0 && (errno == EAGAIN || errno == EINTR)) continue;
    if (count <= 0) return std::nullopt;
    received += count;
    if (inspect != nullptr) inspect({bytes.data(), received});
  }
  return bytes;
}

bool shake_hands(const Descriptor& socket, const Secret& secret, const Patience& patience) {
  // Another kind of server may send less than a greeting, and then wait for us.
  const auto greeting = receive(socket, kGreetingBytes, patience, check_greeting);
  if (!greeting) return false;
  const std::string answer = make_answer(secret, *greeting);
  ::send(socket.get(), answer.data(), answer.size(), MSG_NOSIGNAL);
  const auto verdict = receive(socket, kVerdictBytes, patience);
  if (!verdict) return false;
  check_verdict(secret, *greeting, answer, *verdict);
  return true;
}

}  // namespace

Descriptor dial(const Endpoint& endpoint, const Secret& secret, const Patience& patience) {
  do {
    Descriptor socket = connect_to(endpoint, patience);
    if (socket && shake_hands(socket, secret, patience)) return socket;
    std::this_thread::sleep_for(kRedialDelay);
  } while (patience.endures());
  throw Error(ErrorKind::kTransport, "it kept hanging up during the handshake");
}

int try_connect(const Descriptor& socket, const Endpoint& endpoint, const Patience& patience) {
  int code = ::connect(socket.get(), endpoint.address(), endpoint.length()) == 0 ? 0 : errno;
  if (code == EINPROGRESS) {
    await_socket(socket, POLLOUT, patience);
    socklen_t length = sizeof(code);
    ::getsockopt(socket.get(), SOL_SOCKET, SO_ERROR, &code, &length);
  }
  return code;
}

void await_socket(const Descriptor& socket, short events, const Patience& patience) {
  pollfd request{.fd = socket.get(), .events = events};
  do {
    const auto nap = std::chrono::ceil<std::chrono::milliseconds>(patience.next_nap());
    if (::poll(&request, 1, static_cast<int>(nap.count())) > 0) return;
  } while (patience.endures());
  throw Error(ErrorKind::kTransport, "it did not answer in time");
}

}  // namespace hvd
