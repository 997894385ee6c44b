#include "backends/shm/shm_pipe.h"

#include <fmt/core.h>
#include <sched.h>

#include <algorithm>
#include <array>
#include <asio/io_context.hpp>
#include <asio/posix/stream_descriptor.hpp>
#include <asio/post.hpp>
#include <atomic>
#include <optional>
#include <utility>

#include "backends/shm/segment.h"
#include "common/error.h"
#include "net/blocking_io.h"
#include "net/dial.h"
#include "net/listener.h"

namespace hvd {
namespace {

constexpr std::size_t kRingCapacity = std::size_t{512} << 10;
// Each end publishes its progress after this many bytes, so that both copy at the same time.
constexpr std::size_t kRingPiece = std::size_t{64} << 10;
// This covers the copy of a piece, so that neither end sleeps in the middle of a long message.
constexpr std::chrono::microseconds kRingSpinLimit{50};

[[noreturn]] void throw_pipe_ended() {
  throw Error(ErrorKind::kTransport, "the connection has ended");
}

// One direction of a pipe. Zero bytes are a valid initial state.
struct Ring {
  // Both count bytes since the pipe was opened.
  alignas(kCacheLine) std::atomic<std::uint64_t> written;
  alignas(kCacheLine) std::atomic<std::uint64_t> read;
  alignas(kCacheLine) Futex changed;
  std::atomic<bool> has_ended;
  alignas(kCacheLine) std::array<std::byte, kRingCapacity> bytes;

  // Returns once `condition` holds, and throws if the pipe ends first.
  template <typename Condition>
  void await(Condition condition) {
    if (condition()) return;
    const auto should_stop = [&] { return condition() || has_ended; };
    const Deadline limit = Deadline::after(kRingSpinLimit);
    while (!should_stop() && !limit.has_passed()) ::sched_yield();
    while (!should_stop()) changed.sleep_unless(should_stop, Deadline::never());
    // The peer may have written its last bytes just before it ended the pipe.
    if (!condition()) throw_pipe_ended();
  }
};

using Rings = std::array<Ring, 2>;

Rings& rings_in(const Mapping& mapping) { return *reinterpret_cast<Rings*>(mapping.base()); }

void end_rings(const Mapping& mapping) {
  for (Ring& ring : rings_in(mapping)) {
    ring.has_ended = true;
    ring.changed.notify();
  }
}

class ShmPipe final : public Pipe {
 public:
  ShmPipe(std::shared_ptr<const Mapping> mapping, bool is_caller)
      : mapping_(std::move(mapping)),
        out_(&rings_in(*mapping_)[is_caller ? 0 : 1]),
        in_(&rings_in(*mapping_)[is_caller ? 1 : 0]) {}
  ~ShmPipe() override { end_rings(*mapping_); }

  void write(std::string_view text, std::span<const std::byte> bytes) override {
    append_text(text);
    write_bytes(bytes);
  }

  bool try_write(std::string_view text, std::span<const std::byte> bytes) override {
    const std::size_t size = sizeof(Length) + text.size() + bytes.size();
    if (size > std::min(kRingPiece, room_left()) || has_ended()) return false;
    append_text(text);
    append(bytes);
    publish();
    return true;
  }

  void write_bytes(std::span<const std::byte> bytes) override {
    if (has_ended()) throw_pipe_ended();
    append(bytes);
    publish();
  }

  std::string read_text() override {
    Length length = 0;
    read(std::as_writable_bytes(std::span(&length, 1)));
    std::string text(length, '\0');
    read(std::as_writable_bytes(std::span(text)));
    return text;
  }

  void read(std::span<std::byte> room) override {
    for (std::uint64_t position = in_->read; !room.empty();) {
      in_->await([&] { return in_->written != position; });
      const auto piece = piece_at(*in_, position, std::min(room.size(), in_->written - position));
      std::ranges::copy(piece, room.begin());
      room = room.subspan(piece.size());
      in_->read = position += piece.size();
      in_->changed.notify();
    }
  }

  bool has_ended() const override { return out_->has_ended; }
  void break_off() override { end_rings(*mapping_); }

 private:
  using Length = std::uint32_t;

  static std::span<std::byte> piece_at(Ring& ring, std::uint64_t position, std::size_t most) {
    const auto until_wrap = std::span(ring.bytes).subspan(position % kRingCapacity);
    return until_wrap.first(std::min({until_wrap.size(), most, kRingPiece}));
  }

  std::size_t room_left() const { return kRingCapacity - (appended_ - out_->read); }

  // The last bytes stay unpublished, so that a short message wakes the reader only once.
  void append(std::span<const std::byte> bytes) {
    while (!bytes.empty()) {
      if (room_left() == 0 || appended_ - out_->written >= kRingPiece) publish();
      out_->await([this] { return room_left() > 0; });
      const auto piece = piece_at(*out_, appended_, std::min(bytes.size(), room_left()));
      std::ranges::copy(bytes.first(piece.size()), piece.begin());
      bytes = bytes.subspan(piece.size());
      appended_ += piece.size();
    }
  }

  void append_text(std::string_view text) {
    const auto length = static_cast<Length>(text.size());
    append(std::as_bytes(std::span(&length, 1)));
    append(std::as_bytes(std::span(text)));
  }

  void publish() {
    out_->written = appended_;
    out_->changed.notify();
  }

  std::shared_ptr<const Mapping> mapping_;
  Ring* out_;
  Ring* in_;
  std::uint64_t appended_ = 0;
};

// The callee creates the memory, and passes it over an authenticated abstract Unix socket.
class ShmPipeConnector final : public PipeConnector {
 public:
  ShmPipeConnector(Group group, PipeHandler on_pipe)
      : group_(std::move(group)), on_pipe_(std::move(on_pipe)) {
    const std::string name = "hvd-" + random_text(32);
    try {
      listener_.emplace("hvd-pipe-listen", Endpoint::abstract(name), group_.session->secret(),
                        group_.log, [this](Descriptor socket) { answer(std::move(socket)); });
    } catch (const Error& error) {
      note_refusal(error);
    }
    group_.session->put(key_of(group_.rank), listener_ ? name : "");
  }
  // Its thread uses `listener_`, and so must end before that is destroyed.
  ~ShmPipeConnector() override {
    if (listener_) listener_->stop();
  }

  std::unique_ptr<Pipe> open(int member, const InterruptCheck& check) override {
    const std::string name = group_.session->get(key_of(member), check);
    if (!listener_ || name.empty()) {
      throw Error(ErrorKind::kTransport, "one of the two ranks cannot listen on a Unix socket");
    }
    const WaitLimit wait_limit{Deadline::after(group_.silence_limit), check};
    Descriptor socket = dial(Endpoint::abstract(name), group_.session->secret(), wait_limit);
    const Descriptor file = receive_descriptor(socket, wait_limit);
    const auto mapping = std::make_shared<const Mapping>(file, sizeof(Rings));
    end_with(std::move(socket), mapping);
    return std::make_unique<ShmPipe>(mapping, true);
  }

 private:
  std::string key_of(int member) const {
    return fmt::format("{}/pipe/shm/{}", group_.name, member);
  }

  void note_refusal(const Error& error) const {
    group_.log.write(LogLevel::kDebug,
                     fmt::format("cannot offer shared memory for send and recv: {}", error.what()));
  }

  void answer(Descriptor socket) {
    try {
      const Descriptor file = create_shared_file("hvd-pipe", sizeof(Rings));
      const auto mapping = std::make_shared<const Mapping>(file, sizeof(Rings));
      send_descriptor(socket, file.get());
      end_with(std::move(socket), mapping);
      on_pipe_(std::make_unique<ShmPipe>(mapping, false));
    } catch (const Error& error) {
      note_refusal(error);
    }
  }

  // A peer that dies cannot end the pipe itself, but the kernel closes its socket.
  void end_with(Descriptor socket, std::weak_ptr<const Mapping> mapping) {
    using Socket = asio::posix::stream_descriptor;
    asio::io_context& loop = listener_->loop();
    asio::post(loop, [&loop, socket = std::move(socket), mapping = std::move(mapping)]() mutable {
      const auto watched = std::make_shared<Socket>(loop, socket.release());
      watched->async_wait(Socket::wait_read, [watched, mapping](asio::error_code) {
        if (const auto alive = mapping.lock()) end_rings(*alive);
      });
    });
  }

  Group group_;
  PipeHandler on_pipe_;
  std::optional<BackgroundListener> listener_;
};

}  // namespace

std::unique_ptr<PipeConnector> make_shm_pipe_connector(const Group& group, PipeHandler on_pipe) {
  return std::make_unique<ShmPipeConnector>(group, std::move(on_pipe));
}

}  // namespace hvd
