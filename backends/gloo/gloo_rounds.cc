#include "backends/gloo/gloo_rounds.h"

#include <algorithm>
#include <cstring>
#include <utility>

namespace hvd {
namespace {

using Length = std::uint32_t;  // Precedes each message.
constexpr std::byte kRing{1};

}  // namespace

GlooRounds::GlooRounds(Mesh& mesh, const Hypercube& cube, MergeMessages merge)
    : mesh_(&mesh),
      merge_(std::move(merge)),
      neighbours_(cube.neighbours(mesh.group().rank)),
      doorbell_room_(neighbours_.size()) {
  const int rank = mesh.group().rank;
  const auto companion = cube.companion(rank);
  if (companion && cube.is_guest(rank)) {
    hops_.push_back({*companion, true, Arrival::kReplace});
    return;
  }
  if (companion) hops_.push_back({*companion, false, Arrival::kMerge});
  for (int dimension = 0; dimension < cube.dimensions(); ++dimension) {
    hops_.push_back({cube.partner(rank, dimension), true, Arrival::kMerge});
  }
  if (companion) hops_.push_back({*companion, true, Arrival::kNone});
}

void GlooRounds::begin(std::string_view message, std::string_view /*cargo*/, bool peers_may_sleep) {
  merged_ = message;
  next_hop_ = 0;
  if (hops_.empty()) return;
  open_inboxes();
  send(hops_.front());
  if (!peers_may_sleep) return;
  open_doorbell();
  for (const int peer : neighbours_) {
    rings_sent_.push_back(mesh_->send(peer, Lane::kDoorbell, {&kRing, 1}));
  }
}

const RoundResult* GlooRounds::await_end(Deadline /*deadline*/) {
  while (next_hop_ < hops_.size()) {
    Hop& hop = hops_[next_hop_];
    if (hop.arrival != Arrival::kNone) {
      if (!mesh_->await_unless_woken(hop.incoming)) return nullptr;
      absorb(hop);
    }
    if (++next_hop_ < hops_.size()) send(hops_[next_hop_]);
  }
  finish();
  result_.messages = {merged_};
  return &result_;
}

bool GlooRounds::await_peer(Deadline /*deadline*/) {
  open_doorbell();
  if (rings_heard_ == 0 && mesh_->await_unless_woken(doorbell_)) ++rings_heard_;
  return rings_heard_ > 0;
}

void GlooRounds::open_inboxes() {
  for (Hop& hop : hops_) {
    if (hop.arrival == Arrival::kNone || hop.incoming) continue;
    hop.inbox.resize(kInboxBytes);
    hop.incoming = mesh_->receive(hop.peer, Lane::kRound, hop.inbox);
  }
}

void GlooRounds::open_doorbell() {
  if (doorbell_) return;
  doorbell_ = mesh_->receive_from_each(neighbours_, Lane::kDoorbell, doorbell_room_);
}

void GlooRounds::send(Hop& hop) {
  if (!hop.sends) return;
  const auto length = static_cast<Length>(merged_.size());
  hop.outbox.assign(reinterpret_cast<const char*>(&length), sizeof(length)).append(merged_);
  const auto bytes = std::as_bytes(std::span(hop.outbox));
  const std::size_t fitted = std::min(bytes.size(), kInboxBytes);
  hop.outgoing[0] = mesh_->send(hop.peer, Lane::kRound, bytes.first(fitted));
  if (fitted < bytes.size()) {
    hop.outgoing[1] = mesh_->send(hop.peer, Lane::kRoundOverflow, bytes.subspan(fitted));
  }
}

void GlooRounds::absorb(Hop& hop) {
  hop.incoming = {};
  Length length = 0;
  std::memcpy(&length, hop.inbox.data(), sizeof(length));
  std::string message(length, '\0');
  const std::size_t fitted = std::min<std::size_t>(length, kInboxBytes - sizeof(length));
  std::memcpy(message.data(), hop.inbox.data() + sizeof(length), fitted);
  if (fitted < length) {
    const auto rest = std::as_writable_bytes(std::span(message)).subspan(fitted);
    mesh_->await(mesh_->receive(hop.peer, Lane::kRoundOverflow, rest));
  }
  if (hop.arrival == Arrival::kReplace) {
    merged_ = std::move(message);
  } else {
    merged_ = hop.peer < mesh_->group().rank ? merge_(message, merged_) : merge_(merged_, message);
  }
}

// Every member is in the round by now, so these waits are short.
void GlooRounds::finish() {
  for (Hop& hop : hops_) {
    for (Transfer& transfer : hop.outgoing) {
      if (transfer) mesh_->await(std::exchange(transfer, {}));
    }
  }
  if (!rings_sent_.empty()) {
    for (const Transfer& ring : rings_sent_) mesh_->await(ring);
    for (; rings_heard_ < neighbours_.size(); ++rings_heard_) mesh_->await(doorbell_);
    rings_sent_.clear();
    rings_heard_ = 0;
    doorbell_ = {};
  }
  try {
    // Gloo sends only to a receive that it has heard of, so an open inbox saves a round trip.
    open_inboxes();
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
    // That peer has finished this round and left. It is the next round that must fail.
  }
}

}  // namespace hvd
