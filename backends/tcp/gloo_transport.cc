#include "backends/tcp/gloo_transport.h"

#include <gloo/context.h>
#include <gloo/transport/context.h>
#include <gloo/transport/unbound_buffer.h>

#include <algorithm>
#include <cstring>
#include <deque>
#include <utility>

namespace hvd {
namespace {

using std::chrono::milliseconds;

// Gloo's messages are the links' control messages, and its slots are their tags.
class LinkBuffer final : public gloo::transport::UnboundBuffer {
 public:
  LinkBuffer(Mesh& mesh, std::span<const int> peers, void* data, std::size_t bytes)
      : UnboundBuffer(data, bytes), mesh_(&mesh), peers_(peers) {}

  void send(int peer, std::uint64_t slot, std::size_t offset, std::size_t bytes) override {
    mesh_->send_control(peer, slot, part(offset, bytes));
    sent_to_.push_back(peer);
  }
  void recv(int peer, std::uint64_t slot, std::size_t offset, std::size_t bytes) override {
    recv(std::vector{peer}, slot, offset, bytes);
  }
  void recv(std::vector<int> peers, std::uint64_t slot, std::size_t offset,
            std::size_t bytes) override {
    receives_.push_back({std::move(peers), slot, part(offset, bytes)});
  }

  bool waitSend(int* peer, milliseconds timeout) override {
    if (!wait(timeout, [this] { return mesh_->is_flushed({sent_to_.data(), 1}, true); })) {
      return false;
    }
    if (peer != nullptr) *peer = sent_to_.front();
    sent_to_.erase(sent_to_.begin());
    return true;
  }
  bool waitRecv(int* peer, milliseconds timeout) override {
    return wait(timeout, [this, peer] { return take_message(peer); });
  }
  void abortWaitSend() override { mesh_->wake(); }
  void abortWaitRecv() override { mesh_->wake(); }

 private:
  struct PostedReceive {
    std::vector<int> peers;
    std::uint64_t slot;
    std::span<std::byte> room;
  };

  std::span<std::byte> part(std::size_t offset, std::size_t bytes) const {
    return {static_cast<std::byte*>(ptr) + offset, std::min(bytes, size - offset)};
  }

  bool wait(milliseconds timeout, const std::function<bool()>& is_done) {
    const bool is_unlimited = timeout == gloo::transport::kUnsetTimeout;
    return mesh_->wait({.peers = peers_,
                        .control_only = true,
                        .is_wakeable = true,
                        .deadline = is_unlimited ? Deadline::never() : Deadline::after(timeout)},
                       is_done);
  }

  // Completes the oldest receive, if its message has arrived.
  bool take_message(int* sender) {
    const PostedReceive& wanted = receives_.front();
    for (const int peer : wanted.peers) {
      auto& inbox = mesh_->link(peer).inbox();
      const auto found = std::ranges::find(inbox, wanted.slot, &ControlMessage::tag);
      if (found == inbox.end()) continue;
      found->bytes.copy(reinterpret_cast<char*>(wanted.room.data()), wanted.room.size());
      inbox.erase(found);
      receives_.erase(receives_.begin());
      if (sender != nullptr) *sender = peer;
      return true;
    }
    for (const int peer : wanted.peers) mesh_->throw_if_ended(peer, true);
    return false;
  }

  Mesh* mesh_;
  std::span<const int> peers_;
  std::vector<int> sent_to_;
  std::vector<PostedReceive> receives_;
};

class LinkTransport final : public gloo::transport::Context {
 public:
  LinkTransport(Mesh& mesh, std::vector<int> peers)
      : Context(mesh.group().rank, mesh.group().size()), mesh_(&mesh), peers_(std::move(peers)) {}

  // The mesh makes the connections, so every pair stays null.
  std::unique_ptr<gloo::transport::Pair>& createPair(int peer) override { return getPair(peer); }

  std::unique_ptr<gloo::transport::UnboundBuffer> createUnboundBuffer(void* data,
                                                                      std::size_t bytes) override {
    return std::make_unique<LinkBuffer>(*mesh_, peers_, data, bytes);
  }

 private:
  Mesh* mesh_;
  std::vector<int> peers_;
};

class LinkContext final : public gloo::Context {
 public:
  LinkContext(Mesh& mesh, std::vector<int> peers)
      : Context(mesh.group().rank, mesh.group().size()) {
    transportContext_ = std::make_shared<LinkTransport>(mesh, std::move(peers));
  }
};

}  // namespace

std::shared_ptr<gloo::Context> make_gloo_context(Mesh& mesh, std::vector<int> peers) {
  return std::make_shared<LinkContext>(mesh, std::move(peers));
}

}  // namespace hvd
