#include "communicator.h"

#include <poll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <set>

namespace simgpu {
namespace {

struct Unlocked {
  Unlocked() { world().mutex.unlock(); }
  ~Unlocked() { world().mutex.lock(); }
};

struct Errors {
  std::set<std::string> texts;  // A caller may still be reading an earlier one.
  const char* last = "";
};

}  // namespace

std::map<nccl::Comm, std::shared_ptr<Communicator>>& live_communicators() {
  return lasting<std::map<nccl::Comm, std::shared_ptr<Communicator>>>();
}

const char*& last_error() { return lasting<Errors>().last; }

Communicator::Communicator(const nccl::UniqueId& id, int own_rank, int rank_count, int own_device,
                           bool blocks)
    : rank(own_rank),
      size(rank_count),
      device(own_device),
      is_blocking(blocks),
      links_(rank_count),
      wake_fd_(eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC)) {
  thread_ = start_thread([this, id] {
    const std::lock_guard lock(world().mutex);
    set_up(id);
    world().changed.notify_all();
    while (is_connected && !is_closed) move_bytes();
    for (Link& link : links_) link.socket = Descriptor();
  });
}

void Communicator::set_up(const nccl::UniqueId& id) try {
  const Time start = now();
  wait_until([&] {
    const std::chrono::milliseconds delay(option("setup_delay_ms"));
    return is_closed || (delay.count() >= 0 && now() - start >= delay);
  });
  if (is_closed) return;
  if (option("setup_error") != 0) {
    return fail(static_cast<nccl::Result>(option("setup_error")), "simulated failure of set-up");
  }
  std::vector<Descriptor> sockets;
  {
    const Unlocked unlocked;
    sockets = connect_ranks(id, rank, size, device, wake_fd_.get());
  }
  for (int peer = 0; peer < size; ++peer) links_[peer].socket = std::move(sockets[peer]);
  is_connected = true;
} catch (const Disconnected&) {
  if (!is_closed) lose_peer();
} catch (const Refusal& refusal) {
  report("ncclCommInitRank: " + refusal.reason);
  fail(kInvalidUsage, refusal.reason);
}

void Communicator::move_bytes() {
  std::vector<pollfd> watched;
  for (const Link& link : links_) {
    const short events = link.outbox.empty() ? POLLIN : POLLIN | POLLOUT;
    watched.push_back({link.socket.get(), events, 0});
  }
  watched.push_back({wake_fd_.get(), POLLIN, 0});
  {
    const Unlocked unlocked;
    poll(watched.data(), watched.size(), -1);
    eventfd_t wake_ups = 0;
    eventfd_read(wake_fd_.get(), &wake_ups);
  }
  for (Link& link : links_) {
    if (link.socket.get() < 0 || (link.receive_some() && link.send_some())) continue;
    link.socket = Descriptor();
    // The peer may have left cleanly, so this is an error only once an operation needs it.
    has_lost_a_peer_ = true;
  }
  world().changed.notify_all();
}

void Communicator::lose_peer() {
  has_lost_a_peer_ = true;
  if (option("remote_errors") != 0) fail(nccl::Result::kRemoteError, "a peer left during set-up");
}

void Communicator::post(int peer, const Signature& signature, const std::byte* payload,
                        std::size_t bytes) {
  Link& link = links_[peer];
  if (peer == rank) {
    return link.inbox(signature.kind).push_back({signature, Bytes(payload, payload + bytes)});
  }
  const Header header{signature, bytes};
  Bytes& frame = link.outbox.emplace_back(sizeof header + bytes);
  std::memcpy(frame.data(), &header, sizeof header);
  std::copy_n(payload, bytes, frame.data() + sizeof header);
  eventfd_write(wake_fd_.get(), 1);
}

std::optional<Message> Communicator::take(int peer, Kind kind) {
  std::deque<Message>& inbox = links_[peer].inbox(kind);
  if (inbox.empty()) {
    if (peer != rank && links_[peer].socket.get() < 0 && option("remote_errors") != 0) {
      fail(nccl::Result::kRemoteError, text("connection closed by remote peer ", peer));
    }
    return std::nullopt;
  }
  Message message = std::move(inbox.front());
  inbox.pop_front();
  return message;
}

bool Communicator::has_sent_all() const {
  return std::ranges::all_of(
      links_, [](const Link& link) { return link.outbox.empty() || link.socket.get() < 0; });
}

void Communicator::fail(nccl::Result result, const std::string& reason) {
  if (error != nccl::Result::kSuccess) return;
  error = result;
  last_error() = lasting<Errors>().texts.insert(reason).first->c_str();
  world().changed.notify_all();
}

void Communicator::close() {
  is_closed = true;
  after_polls = nullptr;
  eventfd_write(wake_fd_.get(), 1);
  world().changed.notify_all();
  {
    const Unlocked unlocked;
    thread_.join();
  }
  wake_fd_ = Descriptor();
}

std::deque<Message>& Communicator::Link::inbox(Kind kind) {
  if (kind == Kind::kSend) return inboxes[1];
  return inboxes[kind == Kind::kRecv ? 2 : 0];
}

bool Communicator::Link::send_some() {
  while (!outbox.empty()) {
    const Bytes& frame = outbox.front();
    const ssize_t count = send(socket.get(), &frame[sent], frame.size() - sent, MSG_NOSIGNAL);
    if (count < 0) return errno == EAGAIN;
    sent += count;
    if (sent < frame.size()) continue;
    outbox.pop_front();
    sent = 0;
  }
  return true;
}

bool Communicator::Link::receive_some() {
  for (;;) {
    const bool is_in_header = received < sizeof header;
    std::byte* to = is_in_header ? reinterpret_cast<std::byte*>(&header) + received
                                 : &payload[received - sizeof header];
    const std::size_t end = sizeof header + (is_in_header ? 0 : header.bytes);
    const ssize_t count = recv(socket.get(), to, end - received, 0);
    if (count <= 0) return count < 0 && errno == EAGAIN;
    received += count;
    if (received < sizeof header) continue;
    payload.resize(header.bytes);
    if (received < sizeof header + header.bytes) continue;
    inbox(header.signature.kind).push_back({header.signature, std::exchange(payload, {})});
    received = 0;
  }
}

}  // namespace simgpu
