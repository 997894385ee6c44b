#include "backends/tcp/gloo_rounds.h"

#include <gloo/context.h>
#include <gloo/transport/unbound_buffer.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "backends/tcp/gloo_transport.h"

namespace hvd {
namespace {

enum Slot : std::uint8_t { kPacketSlot, kOverflowSlot, kDoorbellSlot };

// Precedes each packet. Gloo needs a receive buffer before the length is known, so what does not
// fit the inbox is sent separately.
using PacketLength = std::uint32_t;
constexpr std::size_t kInboxBytes = 16384;

std::chrono::milliseconds timeout_for(Deadline deadline) {
  if (deadline.is_never()) return gloo::transport::kUnsetTimeout;
  return std::chrono::ceil<std::chrono::milliseconds>(deadline.remaining());
}

}  // namespace

GlooRounds::GlooRounds(Mesh& mesh, MergeMessages merge)
    : rank_(mesh.group().rank),
      merge_(std::move(merge)),
      neighbours_(Hypercube(mesh.group().size()).neighbours(rank_)),
      context_(make_gloo_context(mesh, neighbours_)),
      hops_(SchedulePlanner(mesh.group().size(), rank_, 0).round()),
      inbox_bytes_(kInboxBytes, '\0'),
      inbox_(context_->createUnboundBuffer(inbox_bytes_.data(), kInboxBytes)),
      doorbell_(context_->createUnboundBuffer(nullptr, 0)),
      yet_to_ring_(neighbours_) {
  std::erase_if(hops_, [](const Hop& hop) { return hop.is_empty(); });
}

GlooRounds::~GlooRounds() = default;

void GlooRounds::begin(std::string_view message, const InlinePayload& payload,
                       bool peers_may_sleep) {
  merged_ = message;
  payload_ = payload.bytes;
  reduction_ = payload.reduction;
  if (hops_.empty() || reduction_.prescale != 1) {
    const std::array own{bytes_of(payload_)};
    reduce(writable_bytes_of(payload_), own, payload_.size(),
           hops_.empty() ? reduction_ : reduction_.without_postscale());
  }
  expects_rings_ = peers_may_sleep;
  if (peers_may_sleep) {
    for (const int peer : neighbours_) send(peer, kDoorbellSlot, "");
  }
  next_hop_ = 0;
  if (!hops_.empty()) begin_hop(hops_.front());
}

const RoundResult* GlooRounds::await_end(Deadline deadline) {
  while (next_hop_ < hops_.size()) {
    const Hop& hop = hops_[next_hop_];
    if (hop.received.size > 0) {
      if (!await_packet(hop.peer, deadline)) return nullptr;
      absorb(hop);
    }
    if (++next_hop_ < hops_.size()) begin_hop(hops_[next_hop_]);
  }
  // Every member is in the round by now, so these waits are short.
  for (; !outgoing_.empty(); outgoing_.pop_front()) {
    if (!outgoing_.front().buffer->waitSend(timeout_for(deadline))) return nullptr;
  }
  while (expects_rings_ && !yet_to_ring_.empty()) {
    if (!await_ring(deadline)) return nullptr;
  }
  yet_to_ring_ = neighbours_;
  result_.messages = {merged_};
  result_.payload = payload_;
  return &result_;
}

bool GlooRounds::await_peer(Deadline deadline) {
  return yet_to_ring_.size() < neighbours_.size() || await_ring(deadline);
}

void GlooRounds::wake() { inbox_->abortWaitRecv(); }

bool GlooRounds::await_ring(Deadline deadline) {
  if (!std::exchange(is_doorbell_posted_, true)) doorbell_->recv(yet_to_ring_, kDoorbellSlot);
  int peer = 0;
  if (!doorbell_->waitRecv(&peer, timeout_for(deadline))) return false;
  is_doorbell_posted_ = false;
  std::erase(yet_to_ring_, peer);
  return true;
}

void GlooRounds::begin_hop(const Hop& hop) {
  if (hop.sent.size > 0) {
    std::string bytes(sizeof(PacketLength), '\0');
    RoundPacket{payload_, merged_}.append_to(bytes);
    const auto length = static_cast<PacketLength>(bytes.size() - sizeof(PacketLength));
    std::memcpy(bytes.data(), &length, sizeof(length));
    std::string rest = bytes.substr(std::min(bytes.size(), kInboxBytes));
    bytes.resize(bytes.size() - rest.size());
    send(hop.peer, kPacketSlot, std::move(bytes));
    if (!rest.empty()) send(hop.peer, kOverflowSlot, std::move(rest));
  }
  if (hop.received.size > 0) inbox_->recv(hop.peer, kPacketSlot);
}

void GlooRounds::send(int peer, std::uint64_t slot, std::string bytes) {
  Outgoing& outgoing = outgoing_.emplace_back(Outgoing{std::move(bytes)});
  outgoing.buffer = context_->createUnboundBuffer(outgoing.bytes.data(), outgoing.bytes.size());
  outgoing.buffer->send(peer, slot);
}

bool GlooRounds::await_packet(int peer, Deadline deadline) {
  if (!overflow_) {
    if (!inbox_->waitRecv(timeout_for(deadline))) return false;
    PacketLength length = 0;
    std::memcpy(&length, inbox_bytes_.data(), sizeof(length));
    packet_.assign(inbox_bytes_, sizeof(length), length);
    const std::size_t fitted = packet_.size();
    if (fitted == length) return true;
    packet_.resize(length);
    overflow_ = context_->createUnboundBuffer(&packet_[fitted], length - fitted);
    overflow_->recv(peer, kOverflowSlot);
  }
  if (!overflow_->waitRecv(timeout_for(deadline))) return false;
  overflow_.reset();
  return true;
}

void GlooRounds::absorb(const Hop& hop) {
  const auto [payload, message] = RoundPacket::read(packet_);
  if (hop.arrival == Hop::Arrival::kReplaces) {
    merged_ = message;
    payload_ = payload;
    return;
  }
  merged_ = hop.peer < rank_ ? merge_(message, merged_) : merge_(merged_, message);
  if (payload.size() != payload_.size()) payload_.clear();
  hop.reduce_into({writable_bytes_of(payload_), payload_.size()}, bytes_of(payload_),
                  bytes_of(payload), rank_, reduction_);
}

}  // namespace hvd
