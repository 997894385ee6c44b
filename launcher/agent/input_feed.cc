#include "launcher/agent/input_feed.h"

#include <unistd.h>

#include <cerrno>

namespace hvd::launcher {

InputFeed::InputFeed(EventLoop& loop, Descriptor pipe, Task on_taken)
    : pipe_(std::make_unique<Watch>(loop, std::move(pipe))), on_taken_(std::move(on_taken)) {}

void InputFeed::feed(std::string_view bytes) {
  if (bytes.empty()) pipe_.reset();
  if (!pipe_) return;
  pending_ = bytes;
  write_pending();
}

void InputFeed::write_pending() {
  const ssize_t count = ::write(pipe_->fd(), pending_.data(), pending_.size());
  if (count < 0 && errno != EAGAIN) {
    pipe_.reset();
    return;
  }
  if (count > 0) pending_.erase(0, static_cast<std::size_t>(count));
  if (pending_.empty()) {
    on_taken_();
  } else {
    pipe_->when_writable([this] { write_pending(); });
  }
}

}  // namespace hvd::launcher
