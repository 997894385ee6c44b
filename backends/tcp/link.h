// The connections between two ranks, and the messages on them.
//
// One TCP connection seldom fills a link: clouds cap each flow, and the kernel caps its window. So
// a link has several streams, and cuts each transfer into fragments for whichever stream has room.
// Control messages are small and stay in order, on the first stream.
#pragma once

#include <poll.h>

#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "backends/interface/spans.h"
#include "net/connector.h"

namespace hvd {

// Bytes on their way to or from a peer. A send matches the receive with the same tag, which must
// have the same size. Neither may be empty, or move in memory before it is done.
template <typename Byte>
struct Transfer {
  std::uint64_t tag = 0;
  Spans<Byte> bytes;
  std::size_t moved = 0;

  bool is_done() const { return moved == bytes.size(); }
};
using Send = Transfer<const std::byte>;
using Receive = Transfer<std::byte>;

struct ControlMessage {
  std::uint64_t tag = 0;
  std::string bytes;
};

// It never blocks, except to close. One thread at a time may use it.
class Link {
 public:
  using Socket = Connector::Socket;

  // `open` gives the socket of each stream. The end that dials opens all but the first only once
  // there is much to carry.
  Link(std::size_t streams, bool dials, std::function<Socket(std::size_t index)> open);

  const Socket& first_socket() const { return streams_.front().socket; }

  void send(Send& transfer);
  void receive(Receive& transfer);
  // Calls `visit` with the tag of each fragment that has begun to arrive before its receive. That
  // stream waits, so a peer must not send what we cannot take yet ahead of what we need first.
  template <typename Visit>
  void for_each_unexpected(Visit visit) {
    for (Stream& stream : streams_) {
      if (!can_read(stream)) visit(stream.header.tag);
    }
  }

  void send_control(std::uint64_t tag, std::span<const std::byte> bytes);
  // The control messages that have arrived, for the caller to take.
  std::deque<ControlMessage>& inbox() { return inbox_; }

  // The bytes of the sends that no stream has taken yet.
  std::size_t backlog() const { return backlog_; }
  // Whether the kernel has everything that was sent.
  bool is_flushed(bool control_only) const;
  // Whether the peer has closed the link, and everything that it sent has been read.
  bool has_ended(bool control_only) const;

  // Adds a request for poll(2) for each stream. One whose `revents` is set is ready already.
  void prepare(std::vector<pollfd>& requests, bool control_only);
  // Reads and writes what the same requests allow, and returns how many they were.
  std::size_t advance(const pollfd* requests, bool control_only);

 private:
  // Precedes the bytes of a fragment or a control message.
  struct Header {
    std::uint64_t tag = 0;
    std::uint64_t offset = 0;
    std::uint32_t size = 0;
    std::uint32_t is_control = 0;
  };
  struct Stream {
    Socket socket;
    bool is_flushed = true;
    std::size_t fragment_bytes = 0;
    Clock::time_point last_fragment;
    // What is being read.
    Header header;
    std::size_t header_bytes = 0;
    std::size_t body_bytes = 0;
    Receive* receive = nullptr;
    std::string control;
  };

  std::size_t count_streams(bool control_only) const { return control_only ? 1 : streams_.size(); }
  void open_streams(std::size_t count);
  void write(Stream& stream);
  static void adapt_fragments(Stream& stream);
  bool can_read(Stream& stream);
  void read(Stream& stream);
  static std::span<std::byte> room_of(Stream& stream);
  void end_body(Stream& stream);

  std::size_t width_;
  std::function<Socket(std::size_t)> open_;
  std::vector<Stream> streams_;
  bool needs_all_streams_ = false;
  std::deque<Send*> sends_;
  std::size_t backlog_ = 0;
  std::unordered_map<std::uint64_t, Receive*> receives_;
  std::deque<ControlMessage> inbox_;
};

}  // namespace hvd
