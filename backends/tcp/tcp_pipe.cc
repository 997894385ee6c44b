#include "backends/tcp/tcp_pipe.h"

#include <fmt/core.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <utility>

#include "backends/tcp/mesh.h"

namespace hvd {
namespace {

// Up to this size, bytes follow their text as a control message.
constexpr std::size_t kMostBytesInOrder = std::size_t{16} << 10;

// A rank may have a pipe to and from every other, so the larger the job, the fewer streams each
// has.
std::size_t streams_of_pipes(const Group& group) {
  constexpr std::size_t kStreamsForAllPipes = 256;
  return std::clamp<std::size_t>(kStreamsForAllPipes / 2 / group.size(), 1, kStreamsPerHost);
}

std::string pipe_name(const Group& group, int caller) {
  return fmt::format("{}/pipe/{}", group.name, caller);
}

// A pipe is a link of its own. Texts are control messages, and large bytes are transfers that both
// ends number in order.
class TcpPipe final : public Pipe {
 public:
  // Only the end that dials passes `callee`.
  TcpPipe(const Group& group, int peer, const ConnectorAddress* callee,
          const std::atomic<bool>& has_job_failed)
      : mesh_(group), peer_(peer), has_job_failed_(&has_job_failed) {
    mesh_.add_link(peer, pipe_name(group, callee != nullptr ? group.rank : peer),
                   streams_of_pipes(group), callee);
    first_socket_ = link().first_socket();
  }
  ~TcpPipe() override {
    mesh_.close([this] { return !*has_job_failed_; });
  }

  void write(std::string_view text, std::span<const std::byte> bytes) override {
    mesh_.send_control(peer_, 0, std::as_bytes(std::span(text)));
    write_bytes(bytes);
  }

  void write_bytes(std::span<const std::byte> bytes) override {
    Send transfer;
    if (bytes.size() > kMostBytesInOrder) {
      transfer = {sent_++, {bytes.data(), bytes.size()}};
      link().send(transfer);
    } else if (!bytes.empty()) {
      mesh_.send_control(peer_, 0, bytes);
    }
    await(bytes.size() <= kMostBytesInOrder, [this] {
      if (link().is_flushed(false)) return true;
      mesh_.throw_if_ended(peer_, true);
      return false;
    });
  }

  std::string read_text() override {
    await(true, [this] {
      if (link().inbox().empty()) mesh_.throw_if_ended(peer_, true);
      return !link().inbox().empty();
    });
    std::string text = std::move(link().inbox().front().bytes);
    link().inbox().pop_front();
    return text;
  }

  void read(std::span<std::byte> room) override {
    if (room.empty()) return;
    if (room.size() <= kMostBytesInOrder) {
      read_text().copy(reinterpret_cast<char*>(room.data()), room.size());
      return;
    }
    Receive transfer{received_++, {room.data(), room.size()}};
    link().receive(transfer);
    await(false, [&] {
      if (!transfer.is_done()) mesh_.throw_if_ended(peer_, false);
      return transfer.is_done();
    });
  }

  bool has_ended() const override {
    pollfd request = first_socket_->poll_request(POLLRDHUP);
    return request.revents != 0 || ::poll(&request, 1, 0) > 0;
  }

  void break_off() override {
    mesh_.abort(Error(ErrorKind::kTransport, "the connection has ended"));
    mesh_.end_writing();
  }

 private:
  Link& link() { return mesh_.link(peer_); }
  void await(bool control_only, const std::function<bool()>& is_done) {
    mesh_.wait({.peers = {&peer_, 1}, .control_only = control_only}, is_done);
  }

  Mesh mesh_;
  int peer_;
  const std::atomic<bool>* has_job_failed_;
  Link::Socket first_socket_;
  std::uint64_t sent_ = 0;
  std::uint64_t received_ = 0;
};

class TcpPipeConnector final : public PipeConnector {
 public:
  TcpPipeConnector(Group group, PipeHandler on_pipe)
      : group_(std::move(group)),
        on_pipe_(std::move(on_pipe)),
        watch_(group_.session->watch([this](const GenerationEnd& ending) {
          if (!ending.progress && !ending.follows_departure) has_job_failed_ = true;
        })) {
    group_.connector->on_unexpected([this](const std::string& stream) { accept(stream); });
    publish_address(group_);
  }
  ~TcpPipeConnector() override { group_.connector->on_unexpected(nullptr); }

  std::unique_ptr<Pipe> open(int member, const InterruptCheck& check) override {
    const ConnectorAddress callee = address_of(group_, member, check);
    return std::make_unique<TcpPipe>(group_, member, &callee, has_job_failed_);
  }

 private:
  // Most unexpected streams are those of collectives, whose callee is merely late.
  void accept(const std::string& stream) try {
    for (int caller = 0; caller < group_.size(); ++caller) {
      if (stream != stream_name(pipe_name(group_, caller), 0)) continue;
      return on_pipe_(std::make_unique<TcpPipe>(group_, caller, nullptr, has_job_failed_));
    }
  } catch (const std::exception& fault) {
    group_.session->report_failure(
        fmt::format("cannot serve another peer of send or recv: {}", fault.what()));
  }

  Group group_;
  PipeHandler on_pipe_;
  std::atomic<bool> has_job_failed_ = false;
  Session::Watch watch_;
};

}  // namespace

std::unique_ptr<PipeConnector> make_tcp_pipe_connector(const Group& group, PipeHandler on_pipe) {
  return std::make_unique<TcpPipeConnector>(group, std::move(on_pipe));
}

}  // namespace hvd
