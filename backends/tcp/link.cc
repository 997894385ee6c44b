#include "backends/tcp/link.h"

#include <algorithm>
#include <utility>

#include "common/error.h"

namespace hvd {
namespace {

// A link keeps to one stream until it has a transfer of this size.
constexpr std::size_t kWorthAllStreams = std::size_t{32} << 10;

// Large fragments save system calls, but the transfer ends only when the slowest stream has sent
// what it took. So each stream takes what it can send in a few milliseconds.
constexpr std::size_t kSmallestFragment = std::size_t{16} << 10;
constexpr std::size_t kLargestFragment = std::size_t{256} << 10;
constexpr std::chrono::milliseconds kFragmentTime{4};

}  // namespace

Link::Link(std::size_t streams, bool dials, std::function<Socket(std::size_t)> open)
    : width_(streams), open_(std::move(open)) {
  open_streams(dials ? 1 : width_);
}

void Link::open_streams(std::size_t count) {
  while (streams_.size() < count) streams_.push_back({open_(streams_.size())});
}

void Link::send(Send& transfer) {
  needs_all_streams_ |= transfer.bytes.size() >= kWorthAllStreams;
  backlog_ += transfer.bytes.size();
  sends_.push_back(&transfer);
}

void Link::receive(Receive& transfer) {
  needs_all_streams_ |= transfer.bytes.size() >= kWorthAllStreams;
  receives_.emplace(transfer.tag, &transfer);
}

void Link::send_control(std::uint64_t tag, std::span<const std::byte> bytes) {
  Stream& stream = streams_.front();
  const Header header{tag, 0, static_cast<std::uint32_t>(bytes.size()), 1};
  stream.socket->append(std::as_bytes(std::span(&header, 1)));
  stream.socket->append(bytes);
  stream.is_flushed = stream.socket->flush();
}

bool Link::is_flushed(bool control_only) const {
  if (control_only) return streams_.front().is_flushed;
  return sends_.empty() && std::ranges::all_of(streams_, &Stream::is_flushed);
}

bool Link::has_ended(bool control_only) const {
  if (!first_socket()->has_ended()) return false;
  return control_only || std::ranges::all_of(streams_, [](const Stream& stream) {
           return stream.socket->has_ended() || !stream.socket->has_started();
         });
}

void Link::prepare(std::vector<pollfd>& requests, bool control_only) {
  if (needs_all_streams_) open_streams(width_);
  for (std::size_t index = 0; index < count_streams(control_only); ++index) {
    Stream& stream = streams_[index];
    // The link does without a further stream that cannot be connected.
    if (index > 0 && !stream.socket->has_started()) {
      requests.push_back({.fd = -1});
      continue;
    }
    const bool writes = !stream.is_flushed || (!control_only && !sends_.empty());
    const bool reads = can_read(stream) && !stream.socket->has_ended();
    requests.push_back(stream.socket->poll_request(
        static_cast<short>((writes ? POLLOUT : 0) | (reads ? POLLIN : 0))));
  }
}

std::size_t Link::advance(const pollfd* requests, bool control_only) {
  const std::size_t count = count_streams(control_only);
  for (std::size_t index = 0; index < count; ++index) {
    const pollfd& request = requests[index];
    const int ready =
        (request.revents & (POLLERR | POLLHUP)) != 0 ? request.events : request.revents;
    if ((ready & POLLOUT) != 0) write(streams_[index]);
    if ((ready & POLLIN) != 0) read(streams_[index]);
  }
  return count;
}

void Link::write(Stream& stream) {
  stream.is_flushed = stream.socket->flush();
  if (!stream.is_flushed || sends_.empty()) return;
  Send& transfer = *sends_.front();
  adapt_fragments(stream);
  const std::size_t share = std::clamp(backlog_ / width_, kSmallestFragment, stream.fragment_bytes);
  const Range range{transfer.moved, std::min(share, transfer.bytes.size() - transfer.moved)};
  const Header header{transfer.tag, range.offset, static_cast<std::uint32_t>(range.size)};
  stream.socket->append(std::as_bytes(std::span(&header, 1)));
  transfer.bytes.for_each(range, [&](const std::byte* bytes, Range part) {
    stream.socket->append({bytes, part.size});
  });
  transfer.moved += range.size;
  backlog_ -= range.size;
  if (transfer.is_done()) sends_.pop_front();
  stream.is_flushed = stream.socket->flush();
}

void Link::adapt_fragments(Stream& stream) {
  const Clock::time_point now = Clock::now();
  const Clock::duration taken = now - std::exchange(stream.last_fragment, now);
  std::size_t bytes = stream.fragment_bytes;
  if (taken < kFragmentTime / 2) bytes *= 2;
  if (taken > kFragmentTime * 2) bytes /= 2;
  bytes = std::clamp(bytes, kSmallestFragment, kLargestFragment);
  if (std::exchange(stream.fragment_bytes, bytes) != bytes) stream.socket->limit_unsent(bytes);
}

// Whether there is room for the stream's next bytes. This finds the receive of a fragment.
bool Link::can_read(Stream& stream) {
  const Header& header = stream.header;
  if (stream.header_bytes < sizeof(Header) || header.is_control != 0 || stream.receive != nullptr) {
    return true;
  }
  const auto found = receives_.find(header.tag);
  if (found == receives_.end()) return false;
  const std::size_t size = found->second->bytes.size();
  if (header.offset > size || header.size > size - header.offset) {
    throw Error(ErrorKind::kProtocol, "it sent more than was expected");
  }
  stream.receive = found->second;
  return true;
}

// Stops after one fragment, so that the other streams get their turn.
void Link::read(Stream& stream) {
  while (can_read(stream)) {
    const bool is_in_body = stream.header_bytes == sizeof(Header);
    if (is_in_body && stream.body_bytes == stream.header.size) return end_body(stream);
    const std::size_t count = stream.socket->read(room_of(stream));
    (is_in_body ? stream.body_bytes : stream.header_bytes) += count;
    if (count > 0) continue;
    if (stream.header_bytes > 0 && stream.socket->has_ended()) {
      throw Error(ErrorKind::kTransport, "the connection ended in the middle of a message");
    }
    return;
  }
}

std::span<std::byte> Link::room_of(Stream& stream) {
  const Header& header = stream.header;
  if (stream.header_bytes < sizeof(Header)) {
    return std::as_writable_bytes(std::span(&stream.header, 1)).subspan(stream.header_bytes);
  }
  if (header.is_control != 0) {
    stream.control.resize(header.size);
    return std::as_writable_bytes(std::span(stream.control)).subspan(stream.body_bytes);
  }
  return stream.receive->bytes.first_piece(
      {header.offset + stream.body_bytes, header.size - stream.body_bytes});
}

void Link::end_body(Stream& stream) {
  stream.header_bytes = stream.body_bytes = 0;
  if (stream.header.is_control != 0) {
    inbox_.push_back({stream.header.tag, std::exchange(stream.control, {})});
    return;
  }
  Receive& transfer = *std::exchange(stream.receive, nullptr);
  transfer.moved += stream.header.size;
  if (transfer.is_done()) receives_.erase(transfer.tag);
}

}  // namespace hvd
