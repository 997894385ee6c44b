#include "backends/gloo/mesh.h"

#include <fmt/core.h>
#include <gloo/transport/tcp/context.h>

#include <functional>
#include <optional>
#include <set>
#include <utility>

#include "backends/gloo/gloo_transport.h"
#include "backends/gloo/peer_connector.h"
#include "common/scope_exit.h"
#include "common/thread.h"

namespace hvd {
namespace {

// Gloo has no unlimited wait, and a timeout breaks its connections. The rendezvous server detects
// dead peers.
constexpr std::chrono::hours kForever{10 * 365 * 24};

// Gloo's messages begin with a place in its source, which tells our users nothing.
std::string_view without_source_location(std::string_view message) {
  const std::size_t end = message.find("] ");
  return message.starts_with('[') && end != std::string_view::npos ? message.substr(end + 2)
                                                                   : message;
}

// Any other Error already says why the wait was ended.
bool is_connection_fault(const std::exception& thrown) {
  const auto* error = dynamic_cast<const Error*>(&thrown);
  return error == nullptr || error->kind() == ErrorKind::kTransport ||
         error->kind() == ErrorKind::kProtocol || error->kind() == ErrorKind::kSystem;
}

}  // namespace

Transfer::Transfer() = default;
Transfer::Transfer(Transfer&&) noexcept = default;
Transfer& Transfer::operator=(Transfer&&) noexcept = default;
Transfer::~Transfer() = default;

Mesh::Mesh(Group group) : group_(std::move(group)) {}

Mesh::~Mesh() {
  if (!context_) return;
  for (int peer = 0; peer < group_.size(); ++peer) {
    if (!context_->getPair(peer)) continue;
    device_->hurry();
    context_->getPair(peer).reset();
  }
  device_->hurry();  // So that its thread ends promptly.
}

template <typename Action>
auto Mesh::guarded(int peer, Action action) {
  try {
    return action();
  } catch (const std::exception& error) {
    if (!is_connection_fault(error)) throw;
    aborted_.throw_if_raised();
    throw Error(ErrorKind::kTransport,
                fmt::format("cannot talk to {}: {}", peer < 0 ? "its peers" : group_.describe(peer),
                            without_source_location(error.what())));
  }
}

void Mesh::open_context() {
  device_ = std::make_unique<GlooDevice>(group_.address);
  context_ = device_->create_context(group_.rank, group_.size());
}

std::string Mesh::address_key(int callee, int caller) const {
  return fmt::format("{}/gloo/{}>{}", group_.name, callee, caller);
}

// Of each two members, the one with the higher index connects to the other.
void Mesh::connect(const std::vector<int>& peers, const InterruptCheck& check) {
  // The context is needed even without peers, since a wait that only wake() can end needs a buffer
  // too.
  if (!context_) guarded(-1, [this] { open_context(); });
  std::set<int> callees;
  std::set<int> callers;
  for (const int peer : peers) {
    if (!context_->getPair(peer)) (peer < group_.rank ? callees : callers).insert(peer);
  }
  if (callees.empty() && callers.empty()) return;
  // During set-up nobody else would tell us that the peer we are waiting for has died.
  const Session::Watch watch = group_.session->watch([this](const GenerationEnd& ending) {
    if (!ending.progress) abort(ending.error);
  });
  const InterruptCheck may_go_on = [&] {
    aborted_.throw_if_raised();
    if (check) check();
  };
  std::optional<PeerConnector> connector;
  if (!callers.empty()) guarded(-1, [&] { connector.emplace(group_); });
  for (const int peer : callers) {
    group_.session->put(address_key(group_.rank, peer), connector->address());
  }
  for (const int peer : callees) {
    const std::string address = group_.session->get(address_key(peer, group_.rank), may_go_on);
    try {
      guarded(peer, [&] { add_pair(peer, connect_to_member(group_, peer, address, may_go_on)); });
    } catch (const Error& error) {
      if (error.kind() == ErrorKind::kTransport) {
        group_.session->note_no_connection(group_.members[peer]);
      }
      throw;
    }
  }
  while (!callers.empty()) {
    PeerConnector::Call call = connector->accept_member(may_go_on);
    if (callers.erase(call.member) == 0) continue;
    guarded(call.member, [&] { add_pair(call.member, std::move(call.socket)); });
  }
  aborted_.throw_if_raised();
}

void Mesh::add_pair(int peer, Descriptor socket) {
  auto pair = std::make_unique<AdoptedPair>(*context_, device_->native(), peer);
  const auto watch = std::make_shared<Registration>();
  pair->adopt(std::move(socket), {.on_open =
                                      [this, peer, watch](int descriptor) {
                                        *watch = group_.session->health().watch_link(
                                            descriptor, group_.members[peer]);
                                      },
                                  .on_closing = [watch](int /*descriptor*/) { watch->reset(); }});
  context_->getPair(peer) = std::move(pair);
}

// Each transfer has its own Gloo buffer. When a pair closes, Gloo fails every buffer with anything
// pending on it, even if the awaited transfer has completed.
Transfer Mesh::prepare(int peer, std::span<const std::byte> memory, bool is_send) {
  Transfer transfer;
  transfer.buffer_ =
      context_->createUnboundBuffer(const_cast<std::byte*>(memory.data()), memory.size());
  transfer.is_send_ = is_send;
  transfer.peer_ = peer;
  return transfer;
}

Transfer Mesh::send(int peer, Tag tag, std::span<const std::byte> bytes) {
  Transfer transfer = prepare(peer, bytes, true);
  guarded(peer, [&] { transfer.buffer_->send(peer, tag.slot); });
  return transfer;
}

Transfer Mesh::receive(int peer, Tag tag, std::span<std::byte> room) {
  Transfer transfer = prepare(peer, room, false);
  guarded(peer, [&] { transfer.buffer_->recv(peer, tag.slot); });
  return transfer;
}

Transfer Mesh::receive_from_each(const std::vector<int>& peers, Tag tag,
                                 std::span<std::byte> room) {
  Transfer transfer = prepare(-1, room, false);
  for (std::size_t index = 0; index < peers.size(); ++index) {
    guarded(peers[index], [&] { transfer.buffer_->recv(peers[index], tag.slot, index, 1); });
  }
  return transfer;
}

void Mesh::exchange(int to, std::span<const std::byte> bytes, int from, std::span<std::byte> room) {
  const Transfer incoming = room.empty() ? Transfer() : receive(from, Tag::kData, room);
  const Transfer outgoing = bytes.empty() ? Transfer() : send(to, Tag::kData, bytes);
  if (incoming) await(incoming);
  if (outgoing) await(outgoing);
}

bool Mesh::wait(const Transfer& transfer, bool is_wakeable) {
  ask_to_run_promptly();
  const ScopeExit forget([this] {
    const std::scoped_lock lock(mutex_);
    awaited_ = nullptr;
  });
  while (true) {
    {
      const std::scoped_lock lock(mutex_);
      aborted_.throw_if_raised();
      if (is_wakeable && std::exchange(woken_, false)) return false;
      awaited_ = &transfer;
    }
    // Gloo remembers an interruption that comes before the wait, and loses no completion to one.
    const bool is_complete = guarded(transfer.peer_, [&] {
      return transfer.is_send_ ? transfer.buffer_->waitSend(kForever)
                               : transfer.buffer_->waitRecv(kForever);
    });
    if (is_complete) return true;
  }
}

void Mesh::wake() {
  const std::scoped_lock lock(mutex_);
  woken_ = true;
  interrupt_wait();
}

void Mesh::abort(const Error& cause) {
  const std::scoped_lock lock(mutex_);
  aborted_.raise(cause);
  interrupt_wait();
}

void Mesh::interrupt_wait() {
  if (awaited_ == nullptr) return;
  if (awaited_->is_send_) {
    awaited_->buffer_->abortWaitSend();
  } else {
    awaited_->buffer_->abortWaitRecv();
  }
}

}  // namespace hvd
