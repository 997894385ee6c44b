#include "net/frame.h"

#include <fmt/core.h>

#include <cstdint>

#include "common/error.h"

namespace hvd {
namespace {

constexpr std::size_t kLengthBytes = 4;

}  // namespace

void append_frame(std::string& stream, std::string_view payload) {
  for (std::size_t byte = 0; byte < kLengthBytes; ++byte) {
    stream.push_back(static_cast<char>(payload.size() >> (8 * byte)));
  }
  stream.append(payload);
}

void FrameDecoder::feed(std::string_view bytes) {
  buffer_.erase(0, consumed_);
  consumed_ = 0;
  buffer_.append(bytes);
}

std::optional<std::string_view> FrameDecoder::next() {
  const std::string_view unread = std::string_view(buffer_).substr(consumed_);
  if (unread.size() < kLengthBytes) return std::nullopt;
  std::size_t length = 0;
  for (std::size_t byte = 0; byte < kLengthBytes; ++byte) {
    length |= std::size_t{static_cast<std::uint8_t>(unread[byte])} << (8 * byte);
  }
  if (length > max_payload_) {
    throw Error(ErrorKind::kProtocol,
                fmt::format("a frame of {} bytes exceeds the limit of {}", length, max_payload_));
  }
  if (unread.size() - kLengthBytes < length) return std::nullopt;
  consumed_ += kLengthBytes + length;
  return unread.substr(kLengthBytes, length);
}

}  // namespace hvd
