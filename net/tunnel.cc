#include "net/tunnel.h"

#include <array>
#include <asio/io_context.hpp>
#include <asio/posix/stream_descriptor.hpp>
#include <asio/write.hpp>
#include <memory>
#include <string>
#include <utility>

#include "common/error.h"

namespace hvd {
namespace {

class Tunnel : public std::enable_shared_from_this<Tunnel> {
 public:
  Tunnel(asio::io_context& loop, EncryptedSocket remote, Descriptor local,
         std::function<void()> on_end)
      : remote_{asio::posix::stream_descriptor(loop, remote.socket.release())},
        local_{asio::posix::stream_descriptor(loop, local.release())},
        tls_(std::move(remote.tls)),
        on_end_(std::move(on_end)) {}

  void start() {
    read(remote_, local_);
    read(local_, remote_);
  }

 private:
  struct End {
    asio::posix::stream_descriptor socket;
    std::array<char, std::size_t{64} << 10> arrived{};
    std::string leaving;
  };

  void read(End& from, End& to) {
    from.socket.async_read_some(
        asio::buffer(from.arrived),
        [self = shared_from_this(), &from, &to](asio::error_code error, std::size_t count) {
          error ? self->close() : self->pass_on(from, to, {from.arrived.data(), count});
        });
  }

  void pass_on(End& from, End& to, std::string_view bytes) {
    try {
      if (&from == &local_) tls_.send(bytes);
      to.leaving = &from == &local_ ? tls_.take_output() : tls_.receive(bytes);
    } catch (const Error&) {
      return close();
    }
    // If the write fails, the other direction still passes on what that socket has received, and
    // then finds its end.
    asio::async_write(to.socket, asio::buffer(to.leaving),
                      [self = shared_from_this(), &from, &to](asio::error_code error, std::size_t) {
                        if (!error) return self->read(from, to);
                        if (std::exchange(self->has_failed_to_write_, true)) self->close();
                      });
  }

  void close() {
    if (!local_.socket.is_open()) return;
    asio::error_code ignored;
    remote_.socket.close(ignored);  // NOLINT(bugprone-unused-return-value)
    local_.socket.close(ignored);   // NOLINT(bugprone-unused-return-value)
    on_end_();
  }

  End remote_;
  End local_;
  Tls tls_;
  std::function<void()> on_end_;
  bool has_failed_to_write_ = false;
};

}  // namespace

void start_tunnel(asio::io_context& loop, EncryptedSocket remote, Descriptor local,
                  std::function<void()> on_end) {
  std::make_shared<Tunnel>(loop, std::move(remote), std::move(local), std::move(on_end))->start();
}

}  // namespace hvd
