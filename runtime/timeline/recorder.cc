#include "runtime/timeline/recorder.h"

#include <fmt/format.h>

#include <algorithm>

#include "common/environment.h"

namespace hvd {
namespace {

using Kind = TimelineEvent::Kind;

TimelineEvent negotiation(Kind kind, const Operation& operation, Clock::time_point time) {
  return {.kind = kind,
          .time = to_timestamp(time),
          .name = fmt::format("NEGOTIATE_{}", name_of(operation.description.kind))};
}

TimelineEvent transfer_event(std::string_view name, const TensorType& tensor,
                             Clock::time_point start, Clock::time_point end) {
  return {.kind = Kind::kTransfer,
          .time = to_timestamp(start),
          .name = std::string(name),
          .duration = to_timestamp(end) - to_timestamp(start),
          .type = std::string(name_of(tensor.type)),
          .shape = fmt::format("[{}]", fmt::join(tensor.shape, ", "))};
}

}  // namespace

Recorder::Recorder(Timeline& timeline, int process_set, std::string_view backend)
    : timeline_(&timeline),
      process_set_(process_set),
      means_(backend.ends_with("TCP") ? "GLOO" : "SHM") {}

void Recorder::note_submitted(const Operation& operation) const {
  add_to_rows(negotiation(Kind::kBegin, operation, Clock::now()), operation.description,
              operation.sequence);
}

void Recorder::note_round() const {
  if (!timeline_->is_first_rank() || !timeline_->marks_cycles()) return;
  timeline_->add({Kind::kCycle, to_timestamp(Clock::now())});
}

// Every rank hears the same, so one records it.
void Recorder::note_heard(const Negotiator& negotiator,
                          std::span<const std::string_view> messages) const {
  if (!timeline_->is_first_rank()) return;
  const std::uint64_t now = to_timestamp(Clock::now());
  const auto note = [&](const Announcement& announcement, const RankTally& senders) {
    if (announcement.precedes_join) return;
    const Description description = decode_description(negotiator.description_in(announcement));
    for (const int rank : senders.known_ranks()) {
      add_to_rows({.kind = Kind::kTick, .time = now, .name = std::to_string(rank)}, description,
                  announcement.sequence);
    }
  };
  for (const std::string_view message : messages) for_each_announcement(message, note);
}

void Recorder::note_decisions(const Decisions& decisions) const {
  note_negotiated(decisions.agreed);
  note_negotiated(decisions.refused);
}

void Recorder::note_negotiated(std::span<Operation* const> operations) const {
  const Clock::time_point now = Clock::now();
  for (const Operation* operation : operations) {
    add_to_rows(negotiation(Kind::kEnd, *operation, now), operation->description,
                operation->sequence);
  }
}

void Recorder::note_transfer(std::span<const Piece> pieces, Clock::time_point start) const {
  const Description& first = pieces.front().operation->description;
  const std::string_view kind = first.op == ReduceOp::kAdasum ? "ADASUM" : name_of(first.kind);
  const std::string means =
      fmt::format("{}_{}", means_, first.kind == Collective::kBroadcast ? "BCAST" : kind);
  const Clock::time_point end = Clock::now();
  for (const Piece& piece : pieces) {
    TimelineEvent event = transfer_event(kind, piece.tensor(), start, end);
    event.row = row_of(piece.operation->description, piece.operation->sequence, piece.index);
    event.means = means;
    timeline_->add(event);
  }
}

// Messages of one name may be pending together, so each is recorded whole, and they end in order.
void Recorder::note_message(const Operation& operation, bool has_moved) const {
  const Description& description = operation.description;
  const Clock::time_point end = Clock::now();
  const auto or_end = [&](Clock::time_point time) {
    return time == Clock::time_point() ? end : time;  // The recording started later.
  };
  const Clock::time_point start = has_moved ? or_end(operation.moving_since) : end;
  const Clock::time_point submitted = std::min(or_end(operation.submitted_at), start);
  const auto add = [&](TimelineEvent event) {
    event.row = row_of(description, 0, 0);
    const bool is_send = description.kind == Collective::kSend;
    event.row += fmt::format(" {} rank {}", is_send ? "to" : "from", description.root);
    timeline_->add(event);
  };
  add(negotiation(Kind::kBegin, operation, submitted));
  add(negotiation(Kind::kEnd, operation, start));
  if (has_moved)
    add(transfer_event(name_of(description.kind), description.tensors.front(), start, end));
}

// An operation has a row for each tensor, or a single row if it has none.
void Recorder::add_to_rows(TimelineEvent event, const Description& description,
                           std::uint64_t sequence) const {
  for (std::size_t index = 0; index == 0 || index < description.tensors.size(); ++index) {
    event.row = row_of(description, sequence, index);
    timeline_->add(event);
  }
}

std::string Recorder::row_of(const Description& description, std::uint64_t sequence,
                             std::size_t tensor) const {
  std::string row =
      description.scope.empty() ? to_lower(name_of(description.kind)) : description.scope;
  if (!description.name.empty()) row += "." + description.name;
  if (sequence != 0) row += fmt::format(".noname.{}", sequence);
  if (const std::size_t count = description.tensors.size(); count > 1) {
    row += fmt::format("_{}of{}", tensor + 1, count);
  }
  if (process_set_ != 0) row += fmt::format(" in process set {}", process_set_);
  return row;
}

}  // namespace hvd
