// Fuzzes what arrives on a control connection: the handshake, frames, and the messages in them.
//
//   input = limit of a frame in units of 4 bytes, piece (sizes of the chunks), stream
#include <algorithm>
#include <string>
#include <vector>

#include "launcher/agent/protocol.h"
#include "net/frame.h"
#include "net/handshake.h"
#include "rendezvous/messages.h"
#include "target.h"

namespace hvd::fuzz {
namespace {

using hvd::encode;
using launcher::encode;

struct Frames {
  std::vector<std::string> payloads;
  bool ends_oversized = false;

  bool operator==(const Frames&) const = default;
};

Frames cut_by_hand(std::string_view stream, std::size_t limit) {
  Frames frames;
  for (Cutter cutter(stream); cutter.rest().size() >= 4;) {
    std::size_t length = 0;
    for (const std::size_t weight : {1, 1 << 8, 1 << 16, 1 << 24}) length += weight * cutter.byte();
    frames.ends_oversized = length > limit;
    if (frames.ends_oversized || length > cutter.rest().size()) break;
    frames.payloads.emplace_back(cutter.take(length));
  }
  return frames;
}

// Any bytes beyond the listed sizes arrive as one last chunk.
Frames decode_in_chunks(std::string_view stream, std::size_t limit, std::string_view sizes) {
  Frames frames;
  FrameDecoder decoder(limit);
  const auto feed = [&](std::string_view chunk) {
    decoder.feed(chunk);
    while (const auto payload = decoder.next()) frames.payloads.emplace_back(*payload);
  };
  frames.ends_oversized = !unless_refused(ErrorKind::kProtocol, [&] {
    Cutter cutter(stream);
    for (const char size : sizes) feed(cutter.take(static_cast<std::uint8_t>(size)));
    feed(cutter.rest());
    return true;
  });
  return frames;
}

template <typename Message>
void try_message(Message (*decode)(std::string_view), const std::string& payload) {
  const auto message = unless_refused(ErrorKind::kProtocol, [&] { return decode(payload); });
  if (!message) return;
  const std::string encoded = encode(*message);
  require(encoded.size() <= payload.size(), "our encoding is the shortest");
  require(encode(decode(encoded)) == encoded, "a message survives a round trip");
  require(!unless_refused(ErrorKind::kProtocol, [&] { return decode(payload + '\0'); }),
          "a message with a byte too many is refused");
  require(!unless_refused(ErrorKind::kProtocol,
                          [&] { return decode(payload.substr(0, payload.size() - 1)); }),
          "a message with a byte too few is refused");
}

std::string flip_bits(std::string bytes, std::string_view mask) {
  for (std::size_t at = 0; at < std::min(bytes.size(), mask.size()); ++at) {
    bytes[at] = static_cast<char>(bytes[at] ^ mask[at]);
  }
  return bytes;
}

// Returns whether the handshake takes `stream` for a complete proof.
bool passes(Handshake& handshake, std::string_view stream) {
  return unless_refused(ErrorKind::kProtocol,
                        [&] {
                          while (!stream.empty() && !handshake.is_done()) {
                            const std::string_view bytes =
                                stream.substr(0, handshake.wanted_bytes());
                            require(!bytes.empty(), "an unfinished handshake wants more");
                            stream.remove_prefix(bytes.size());
                            handshake.receive(bytes);
                          }
                          return handshake.is_done();
                        })
      .value_or(false);
}

void try_handshake(std::string_view stream) {
  const Secret secret("the job's secret");
  Handshake listener(Tls::Role::kServer, secret, "here");
  require(!passes(listener, stream), "no caller passes without the secret");
  require(listener.was_greeted() == stream.starts_with(make_greeting()),
          "only our name and version are a greeting");
  // The rest takes a millisecond, so it is only for inputs that are about the handshake.
  if (!listener.was_greeted()) return;

  Handshake caller(Tls::Role::kClient, secret, "here");
  require(!passes(caller, stream), "no listener passes without the secret");

  caller = Handshake(Tls::Role::kClient, secret, "here");
  listener = Handshake(Tls::Role::kServer, secret, "here");
  passes(listener, caller.take_output());
  passes(caller, listener.take_output());
  const std::string proof = caller.take_output();
  const std::string altered = flip_bits(proof, stream.substr(kGreetingBytes));
  require(passes(listener, altered) == (altered == proof),
          "a proof is valid only if no bit is changed");
}

}  // namespace

void try_input(std::string_view input) {
  Cutter cutter(input);
  const std::size_t limit = 4 * std::size_t{cutter.byte()};
  const std::string_view sizes = cutter.piece();
  const std::string_view stream = cutter.rest();

  const Frames frames = cut_by_hand(stream, limit);
  require(decode_in_chunks(stream, limit, "") == frames, "the decoder finds the frames");
  require(decode_in_chunks(stream, limit, sizes) == frames, "chunks make no difference");
  std::string rebuilt;
  for (const std::string& payload : frames.payloads) append_frame(rebuilt, payload);
  require(stream.starts_with(rebuilt), "frames survive a round trip");

  // Messages are independent, and each refusal costs an exception.
  constexpr std::size_t kMostMessages = 2;
  for (std::size_t index = 0; index < std::min(frames.payloads.size(), kMostMessages); ++index) {
    try_message(decode_rank_message, frames.payloads[index]);
    try_message(decode_server_message, frames.payloads[index]);
    try_message(launcher::decode_order, frames.payloads[index]);
    try_message(launcher::decode_report, frames.payloads[index]);
  }
  try_handshake(stream);
}

}  // namespace hvd::fuzz
