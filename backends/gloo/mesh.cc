#include "backends/gloo/mesh.h"

#include <fmt/core.h>
#include <gloo/transport/context.h>

#include <utility>

#include "common/scope_exit.h"

namespace hvd {
namespace {

// Gloo has no unlimited wait, and a timeout ruins its connections. Finding dead peers is the
// roster's job.
constexpr std::chrono::hours kForever{10 * 365 * 24};

// Gloo's messages begin with a place in its source, which tells our users nothing.
std::string_view without_source_location(std::string_view message) {
  const std::size_t end = message.find("] ");
  return message.starts_with('[') && end != std::string_view::npos ? message.substr(end + 2)
                                                                   : message;
}

}  // namespace

Transfer::Transfer() = default;
Transfer::Transfer(Transfer&&) noexcept = default;
Transfer& Transfer::operator=(Transfer&&) noexcept = default;
Transfer::~Transfer() = default;

Mesh::Mesh(Group group) : group_(std::move(group)) {}

// Destroying a pair closes it gracefully. Its close() would reset the connection instead, and
// discard what a slower peer has yet to receive.
Mesh::~Mesh() {
  if (!context_) return;
  for (int peer = 0; peer < group_.size(); ++peer) {
    if (!context_->getPair(peer)) continue;
    device_->hurry();
    context_->getPair(peer).reset();
  }
  device_->hurry();  // For the end of its thread.
}

template <typename Action>
auto Mesh::guarded(int peer, Action action) {
  try {
    return action();
  } catch (const Error&) {
    throw;
  } catch (const std::exception& error) {
    aborted_.throw_if_raised();
    throw Error(ErrorKind::kTransport,
                fmt::format("cannot talk to {}: {}", peer < 0 ? "its peers" : group_.describe(peer),
                            without_source_location(error.what())));
  }
}

void Mesh::open_context() {
  device_ = std::make_unique<GlooDevice>(group_.address);
  context_ = device_->create_context(group_.rank, group_.size());
  context_->setTimeout(group_.silence_limit);
}

std::string Mesh::address_key(int from, int to) const {
  return fmt::format("{}/gloo/{}>{}", group_.name, from, to);
}

void Mesh::connect(const std::vector<int>& peers, const InterruptCheck& check) {
  // Even without peers, since a wait that only wake() can end needs a buffer too.
  if (!context_) guarded(-1, [this] { open_context(); });
  std::vector<int> new_peers;
  for (const int peer : peers) {
    guarded(peer, [&] {
      if (context_->getPair(peer)) return;
      const std::vector<char> address = context_->createPair(peer)->address().bytes();
      group_.session->put(address_key(group_.rank, peer), {address.begin(), address.end()});
      new_peers.push_back(peer);
    });
  }
  if (new_peers.empty()) return;
  // During set-up nobody else would tell us that the peer we are waiting for has died.
  const Session::Watch watch = group_.session->watch([this](const Ending& ending) {
    if (!ending.progress) abort(ending.error);
  });
  // Everybody takes its peers in ascending order, so no cycle of waiting can form.
  for (const int peer : new_peers) guarded(peer, [&] { connect_pair(peer, check); });
}

void Mesh::connect_pair(int peer, const InterruptCheck& check) {
  const std::string address = group_.session->get(address_key(peer, group_.rank), [&] {
    aborted_.throw_if_raised();
    if (check) check();
  });
  gloo::transport::Pair* pair = context_->getPair(peer).get();
  {
    const std::scoped_lock lock(mutex_);
    aborted_.throw_if_raised();
    connecting_ = pair;
  }
  const ScopeExit forget([this] {
    const std::scoped_lock lock(mutex_);
    connecting_ = nullptr;
  });
  device_->hurry();
  pair->connect({address.begin(), address.end()});
  aborted_.throw_if_raised();
}

// Each transfer has a buffer of its own: when a pair closes, Gloo fails every buffer that has
// anything pending on it, even for a wait that has already been served.
Transfer Mesh::prepare(int peer, std::span<const std::byte> memory, bool is_send) {
  Transfer transfer;
  transfer.buffer_ =
      context_->createUnboundBuffer(const_cast<std::byte*>(memory.data()), memory.size());
  transfer.is_send_ = is_send;
  transfer.peer_ = peer;
  return transfer;
}

Transfer Mesh::send(int peer, Lane lane, std::span<const std::byte> bytes) {
  Transfer transfer = prepare(peer, bytes, true);
  guarded(peer, [&] { transfer.buffer_->send(peer, static_cast<std::uint64_t>(lane)); });
  return transfer;
}

Transfer Mesh::receive(int peer, Lane lane, std::span<std::byte> room) {
  Transfer transfer = prepare(peer, room, false);
  guarded(peer, [&] { transfer.buffer_->recv(peer, static_cast<std::uint64_t>(lane)); });
  return transfer;
}

Transfer Mesh::receive_from_each(const std::vector<int>& peers, Lane lane,
                                 std::span<std::byte> room) {
  Transfer transfer = prepare(-1, room, false);
  for (std::size_t index = 0; index < peers.size(); ++index) {
    guarded(peers[index], [&] {
      transfer.buffer_->recv(peers[index], static_cast<std::uint64_t>(lane), index, 1);
    });
  }
  return transfer;
}

void Mesh::exchange(int to, std::span<const std::byte> bytes, int from, std::span<std::byte> room) {
  const Transfer incoming = room.empty() ? Transfer() : receive(from, Lane::kData, room);
  const Transfer outgoing = bytes.empty() ? Transfer() : send(to, Lane::kData, bytes);
  if (incoming) await(incoming);
  if (outgoing) await(outgoing);
}

bool Mesh::wait(const Transfer& transfer, bool is_wakeable) {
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
  if (connecting_ != nullptr) connecting_->close();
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
