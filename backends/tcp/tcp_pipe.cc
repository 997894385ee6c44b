#include "backends/tcp/tcp_pipe.h"

#include <fmt/core.h>

#include <utility>

#include "common/wire.h"
#include "net/blocking_io.h"
#include "net/dial.h"
#include "net/listener.h"

namespace hvd {
namespace {

// The caller's first text is its index in the group, so that both ends can watch the link.
class TcpPipe final : public Pipe {
 public:
  TcpPipe(const Group& group, Descriptor socket) : group_(&group), stream_(std::move(socket)) {}
  ~TcpPipe() override { stream_.break_off(); }

  void watch_link_to(int member) {
    link_ = group_->session->health().watch_link(stream_.socket(), group_->members[member]);
  }

  void write(std::string_view text, std::span<const std::byte> bytes) override {
    stream_.write(text, bytes);
  }
  void write_bytes(std::span<const std::byte> bytes) override { stream_.write_bytes(bytes); }
  std::string read_text() override {
    if (!link_) watch_link_to(WireReader(stream_.read_text()).integer(group_->size() - 1));
    return stream_.read_text();
  }
  void read(std::span<std::byte> room) override { stream_.read(room); }
  bool has_ended() const override { return stream_.has_ended(); }
  void break_off() override { stream_.break_off(); }

 private:
  const Group* group_;
  BlockingStream stream_;
  Registration link_;
};

class TcpPipeConnector final : public PipeConnector {
 public:
  TcpPipeConnector(Group group, PipeHandler on_pipe)
      : group_(std::move(group)),
        listener_("hvd-p2p-listen", Endpoint::resolve(group_.address, 0).front(),
                  group_.session->secret(), group_.log,
                  [this, on_pipe = std::move(on_pipe)](Descriptor socket) {
                    on_pipe(std::make_unique<TcpPipe>(group_, std::move(socket)));
                  }) {
    group_.session->put(key_of(group_.rank),
                        encode_record(HostAndPort{group_.address, listener_.port()}));
  }

  std::unique_ptr<Pipe> open(int member, const InterruptCheck& check) override {
    const auto address = decode_record<HostAndPort>(group_.session->get(key_of(member), check));
    Descriptor socket;
    try {
      socket = dial(Endpoint::resolve(address.host, address.port).front(), group_.session->secret(),
                    {Deadline::after(group_.silence_limit), check});
    } catch (const Error& error) {
      // A refused connection may mean that the peer is gone.
      throw Error(ErrorKind::kTransport, error.what());
    }
    auto pipe = std::make_unique<TcpPipe>(group_, std::move(socket));
    pipe->watch_link_to(member);
    pipe->write(encode_record(group_.rank), {});
    return pipe;
  }

 private:
  std::string key_of(int member) const {
    return fmt::format("{}/pipe/tcp/{}", group_.name, member);
  }

  Group group_;
  BackgroundListener listener_;
};

}  // namespace

std::unique_ptr<PipeConnector> make_tcp_pipe_connector(const Group& group, PipeHandler on_pipe) {
  return std::make_unique<TcpPipeConnector>(group, std::move(on_pipe));
}

}  // namespace hvd
