#include "launcher/pmi/connection.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <array>
#include <cerrno>
#include <utility>

namespace hvd::launcher {

Connection::Connection(EventLoop& loop, Descriptor socket, Handlers handlers)
    : socket_(loop, std::move(socket)), handlers_(std::move(handlers)) {
  const int yes = 1;
  ::setsockopt(socket_.fd(), IPPROTO_TCP, TCP_NODELAY, &yes, sizeof(yes));
  socket_.when_readable([this] { read(); });
}

void Connection::send(std::string_view bytes) {
  const bool is_waiting = !unsent_.empty();
  unsent_ += bytes;
  if (!is_waiting) write();
}

void Connection::read() {
  std::array<char, 16384> bytes{};
  const ssize_t count = ::recv(socket_.fd(), bytes.data(), bytes.size(), 0);
  const Handlers handlers = handlers_;  // Copied, since a handler may destroy this object.
  if (count == 0 || (count < 0 && errno != EAGAIN)) return handlers.on_end();
  socket_.when_readable([this] { read(); });
  if (count > 0) handlers.on_bytes({bytes.data(), static_cast<std::size_t>(count)});
}

void Connection::write() {
  const ssize_t count = ::send(socket_.fd(), unsent_.data(), unsent_.size(), MSG_NOSIGNAL);
  if (count < 0 && errno != EAGAIN) return unsent_.clear();
  if (count > 0) unsent_.erase(0, static_cast<std::size_t>(count));
  if (!unsent_.empty()) socket_.when_writable([this] { write(); });
}

}  // namespace hvd::launcher
