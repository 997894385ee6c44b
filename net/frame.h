// Frames on a byte stream: a 32-bit little-endian length, then that many bytes.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>

namespace hvd {

void append_frame(std::string& stream, std::string_view payload);

class FrameDecoder {
 public:
  explicit FrameDecoder(std::size_t max_payload) : max_payload_(max_payload) {}

  void feed(std::string_view bytes);

  // Returns the next complete frame, which is valid until the next feed(). Throws an Error of kind
  // kProtocol as soon as a length exceeds the limit, without waiting for the payload.
  std::optional<std::string_view> next();

 private:
  std::size_t max_payload_;
  std::string buffer_;
  std::size_t consumed_ = 0;
};

}  // namespace hvd
