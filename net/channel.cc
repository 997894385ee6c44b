#include "net/channel.h"

#include <array>
#include <asio/io_context.hpp>
#include <asio/posix/stream_descriptor.hpp>
#include <utility>

#include "common/error.h"
#include "net/frame.h"

namespace hvd {

// Pending reads and writes share ownership, so that a handler may destroy the Channel.
class Channel::Stream : public std::enable_shared_from_this<Stream> {
 public:
  Stream(asio::io_context& loop, Descriptor input, Descriptor output, std::optional<Tls> tls,
         std::size_t max_frame, Handlers handlers)
      : input_(loop, input.release()),
        separate_output_(loop),
        tls_(std::move(tls)),
        decoder_(max_frame),
        handlers_(std::move(handlers)) {
    if (output) separate_output_.assign(output.release());
    writer().non_blocking(true);
  }

  void close() {
    open_ = false;
    asio::error_code ignored;
    input_.close(ignored);            // NOLINT(bugprone-unused-return-value)
    separate_output_.close(ignored);  // NOLINT(bugprone-unused-return-value)
  }

  void read() {
    if (!open_) return;
    input_.async_read_some(asio::buffer(received_),
                           [self = shared_from_this()](asio::error_code error, std::size_t bytes) {
                             self->on_read(error, bytes);
                           });
  }

  void send(std::string_view frame) {
    if (!open_) return;
    if (tls_) {
      std::string text;
      append_frame(text, frame);
      tls_->send(text);
    } else {
      append_frame(queue_, frame);
    }
    write();
  }

  void write() {
    if (tls_) queue_ += tls_->take_output();
    if (!awaiting_room_) flush();
  }

  std::size_t queued_bytes() const { return queue_.size() - flushed_; }

 private:
  asio::posix::stream_descriptor& writer() {
    return separate_output_.is_open() ? separate_output_ : input_;
  }

  void on_read(asio::error_code error, std::size_t bytes) {
    if (!open_) return;
    if (error) {
      end(error == asio::error::eof ? "the other end closed it" : error.message());
      return;
    }
    try {
      const std::string_view arrived(received_.data(), bytes);
      if (tls_) {
        decoder_.feed(tls_->receive(arrived));
        write();
      } else {
        decoder_.feed(arrived);
      }
      while (open_) {
        const auto frame = decoder_.next();
        if (!frame) break;
        handlers_.on_frame(*frame);
      }
    } catch (const Error& refusal) {
      if (open_) end(refusal.what());
    }
    read();
  }

  void end(const std::string& reason) {
    close();
    handlers_.on_close(reason);
  }

  void flush() {
    asio::error_code error;
    while (queued_bytes() > 0 && !error) {
      flushed_ += writer().write_some(asio::buffer(queue_) + flushed_, error);
    }
    // Any other error means that the peer is gone, which the next read reports.
    const bool must_wait = error == asio::error::would_block;
    if (!must_wait) flushed_ = queue_.size();
    if (flushed_ >= queued_bytes()) queue_.erase(0, std::exchange(flushed_, 0));
    if (must_wait) await_room();
  }

  void await_room() {
    awaiting_room_ = true;
    writer().async_wait(asio::posix::stream_descriptor::wait_write,
                        [self = shared_from_this()](asio::error_code) { self->on_room(); });
  }

  void on_room() {
    if (!open_) return;
    awaiting_room_ = false;
    flush();
    if (!awaiting_room_ && handlers_.on_drained) handlers_.on_drained();
  }

  asio::posix::stream_descriptor input_;
  asio::posix::stream_descriptor separate_output_;
  std::optional<Tls> tls_;
  FrameDecoder decoder_;
  Handlers handlers_;
  std::array<char, 16384> received_{};
  std::string queue_;
  std::size_t flushed_ = 0;
  bool open_ = true;
  bool awaiting_room_ = false;
};

Channel::Channel(asio::io_context& loop, Descriptor input, Descriptor output,
                 std::optional<Tls> tls, std::size_t max_frame, Handlers handlers)
    : stream_(std::make_shared<Stream>(loop, std::move(input), std::move(output), std::move(tls),
                                       max_frame, std::move(handlers))) {
  stream_->write();
  stream_->read();
}

Channel::Channel(asio::io_context& loop, EncryptedSocket connection, std::size_t max_frame,
                 Handlers handlers)
    : Channel(loop, std::move(connection.socket), Descriptor(), std::move(connection.tls),
              max_frame, std::move(handlers)) {}

Channel::Channel(asio::io_context& loop, Descriptor socket, std::size_t max_frame,
                 Handlers handlers)
    : Channel(loop, std::move(socket), Descriptor(), std::nullopt, max_frame, std::move(handlers)) {
}

Channel::~Channel() { stream_->close(); }

void Channel::send(std::string_view frame) { stream_->send(frame); }

std::size_t Channel::queued_bytes() const { return stream_->queued_bytes(); }

}  // namespace hvd
