#include "launcher/agent/rank_io.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <cerrno>
#include <limits>

namespace hvd::launcher {

OutputRelay::OutputRelay(EventLoop& loop, std::function<void(report::Output)> send)
    : loop_(&loop), send_(std::move(send)) {}

void OutputRelay::add(Source source, Descriptor pipe) {
  pipes_.try_emplace(source, *loop_, std::move(pipe));
  await(source);
}

void OutputRelay::grant(Stream stream, std::int64_t bytes) {
  credit_[stream] += bytes;
  std::deque<Source>& starved = starved_[stream];
  while (credit_[stream] > 0 && !starved.empty()) {
    const Source next = starved.front();
    starved.pop_front();
    pump(next);
  }
}

void OutputRelay::lift_limit() {
  for (const Stream stream : kStreams) grant(stream, std::numeric_limits<std::int64_t>::max() / 2);
}

void OutputRelay::drain(int worker) {
  for (const Stream stream : kStreams) {
    const auto found = pipes_.find({worker, stream});
    if (found != pipes_.end()) drain(found->first, found->second);
  }
}

void OutputRelay::close_all() {
  for (const auto& [source, pipe] : pipes_) drain(source, pipe);
  pipes_.clear();
  starved_ = {};
}

void OutputRelay::await(Source source) {
  pipes_.at(source).when_readable([this, source] { pump(source); });
}

void OutputRelay::pump(Source source) {
  if (credit_[source.stream] <= 0) {
    starved_[source.stream].push_back(source);
    return;
  }
  const ssize_t count = send_chunk(source, pipes_.at(source));
  if (count > 0 || (count < 0 && errno == EAGAIN)) {
    await(source);
  } else {
    pipes_.erase(source);
  }
}

// Reads only what is there now, since a child of the rank may keep the pipe from ever being empty.
void OutputRelay::drain(Source source, const Watch& pipe) {
  int left = 0;
  if (::ioctl(pipe.fd(), FIONREAD, &left) != 0) return;
  while (left > 0) {
    const ssize_t count = send_chunk(source, pipe);
    if (count <= 0) return;
    left -= static_cast<int>(count);
  }
}

ssize_t OutputRelay::send_chunk(Source source, const Watch& pipe) {
  const ssize_t count = ::read(pipe.fd(), buffer_.data(), buffer_.size());
  if (count > 0) {
    credit_[source.stream] -= count;
    send_({source.worker, source.stream, buffer_.substr(0, static_cast<std::size_t>(count))});
  }
  return count;
}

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
