#include "backends/gloo/gloo_rounds.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "backends/interface/backend.h"

namespace hvd {
namespace {

using Length = std::uint32_t;  // Precedes each message.
constexpr std::byte kRing{1};

}  // namespace

GlooRounds::GlooRounds(Mesh& mesh, MergeMessages merge)
    : mesh_(&mesh),
      merge_(std::move(merge)),
      neighbours_(Hypercube(mesh.group().size()).neighbours(mesh.group().rank)),
      doorbell_room_(neighbours_.size()) {
  for (const Hop& hop : SchedulePlanner(mesh.group().size(), mesh.group().rank, 0).round()) {
    if (hop.sent.size > 0 || hop.received.size > 0) stops_.push_back({hop});
  }
}

void GlooRounds::begin(std::string_view message, const InlinePayload& payload,
                       bool peers_may_sleep) {
  merged_ = message;
  payload_ = payload.bytes;
  reduction_ = payload.reduction;
  if (stops_.empty() || reduction_.prescale != 1) {
    const std::array own{bytes_of(payload_)};
    reduce(writable_bytes_of(payload_), own, payload_.size(),
           stops_.empty() ? reduction_ : reduction_.without_postscale());
  }
  next_stop_ = 0;
  if (stops_.empty()) return;
  open_inboxes();  // Do this first, since a peer that has our message may finish and leave.
  send(stops_.front());
  if (!peers_may_sleep) return;
  open_doorbell();
  for (const int peer : neighbours_) {
    rings_sent_.push_back(mesh_->send(peer, Tag::kDoorbell, {&kRing, 1}));
  }
}

const RoundResult* GlooRounds::await_end(Deadline /*deadline*/) {
  while (next_stop_ < stops_.size()) {
    Stop& stop = stops_[next_stop_];
    if (stop.hop.received.size > 0) {
      if (!mesh_->await_unless_woken(stop.inboxes[round_ % 2].incoming)) return nullptr;
      absorb(stop);
    }
    if (++next_stop_ < stops_.size()) send(stops_[next_stop_]);
  }
  finish();
  result_.messages = {merged_};
  result_.payload = payload_;
  return &result_;
}

bool GlooRounds::await_peer(Deadline /*deadline*/) {
  open_doorbell();
  if (rings_heard_ == 0 && mesh_->await_unless_woken(doorbell_)) ++rings_heard_;
  return rings_heard_ > 0;
}

// Gloo sends only once it knows of the matching receive. Keeping the receives of the next two
// rounds posted tells the peer in time, even when rounds follow each other without a pause.
void GlooRounds::open_inboxes() {
  for (Stop& stop : stops_) {
    for (const std::size_t round : {round_, round_ + 1}) {
      Inbox& inbox = stop.inboxes[round % 2];
      if (stop.hop.received.size == 0 || inbox.incoming) continue;
      inbox.bytes.resize(kInboxBytes);
      inbox.incoming = mesh_->receive(stop.hop.peer, Tag::kRound, inbox.bytes);
    }
  }
}

void GlooRounds::open_doorbell() {
  if (doorbell_) return;
  doorbell_ = mesh_->receive_from_each(neighbours_, Tag::kDoorbell, doorbell_room_);
}

void GlooRounds::send(Stop& stop) {
  if (stop.hop.sent.size == 0) return;
  stop.outbox.assign(sizeof(Length), '\0');
  RoundPacket{payload_, merged_}.append_to(stop.outbox);
  const auto length = static_cast<Length>(stop.outbox.size() - sizeof(Length));
  std::memcpy(stop.outbox.data(), &length, sizeof(length));
  const auto bytes = std::as_bytes(std::span(stop.outbox));
  const std::size_t fitted = std::min(bytes.size(), kInboxBytes);
  stop.outgoing[0] = mesh_->send(stop.hop.peer, Tag::kRound, bytes.first(fitted));
  if (fitted < bytes.size()) {
    stop.outgoing[1] = mesh_->send(stop.hop.peer, Tag::kRoundOverflow, bytes.subspan(fitted));
  }
}

void GlooRounds::absorb(Stop& stop) {
  Inbox& inbox = stop.inboxes[round_ % 2];
  inbox.incoming = {};
  Length length = 0;
  std::memcpy(&length, inbox.bytes.data(), sizeof(length));
  std::string arrived(length, '\0');
  const std::size_t fitted = std::min<std::size_t>(length, kInboxBytes - sizeof(length));
  std::memcpy(arrived.data(), inbox.bytes.data() + sizeof(length), fitted);
  if (fitted < length) {
    const auto rest = std::as_writable_bytes(std::span(arrived)).subspan(fitted);
    mesh_->await(mesh_->receive(stop.hop.peer, Tag::kRoundOverflow, rest));
  }
  const auto [payload, message] = RoundPacket::read(arrived);
  const Hop& hop = stop.hop;
  if (hop.arrival == Hop::Arrival::kReplaces) {
    merged_ = message;
    payload_ = payload;
    return;
  }
  const int rank = mesh_->group().rank;
  merged_ = hop.peer < rank ? merge_(message, merged_) : merge_(merged_, message);
  if (payload.size() != payload_.size()) payload_.clear();
  hop.reduce_into({writable_bytes_of(payload_), payload_.size()}, bytes_of(payload), rank,
                  reduction_);
}

// Every member is in the round by now, so these waits are short.
void GlooRounds::finish() {
  for (Stop& stop : stops_) {
    for (Transfer& transfer : stop.outgoing) {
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
  ++round_;
}

}  // namespace hvd
