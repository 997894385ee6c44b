#include "runtime/timeline/recorder.h"

#include <fmt/core.h>

#include "common/environment.h"

namespace hvd {

Recorder::Recorder(Timeline& timeline, int process_set, std::string_view backend)
    : timeline_(&timeline),
      process_set_(process_set),
      means_(backend.ends_with("TCP") ? "GLOO" : "SHM") {}

void Recorder::note_announced(std::span<Operation* const> operations) const {
  timeline_->write([&](Timeline::Writer& writer) {
    writer.mark_cycle();
    for (const Operation* operation : operations) {
      for (const std::string& row : rows_of(operation->description, operation->sequence)) {
        writer.open_negotiation(row, operation->description.kind);
      }
    }
  });
}

void Recorder::note_heard(const Negotiator& negotiator,
                          std::span<const std::string_view> messages) const {
  timeline_->write([&](Timeline::Writer& writer) {
    const auto note = [&](const Announcement& announcement, const RankTally& senders) {
      if (announcement.precedes_join) return;
      const Description description = decode_description(negotiator.description_in(announcement));
      for (const std::string& row : rows_of(description, announcement.sequence)) {
        writer.open_negotiation(row, description.kind);
        for (const int rank : senders.known_ranks()) writer.note_ready(row, rank);
      }
    };
    for (const std::string_view message : messages) for_each_announcement(message, note);
  });
}

void Recorder::note_decisions(const Decisions& decisions) const {
  timeline_->write([&](Timeline::Writer& writer) {
    for (const auto* operations : {&decisions.agreed, &decisions.refused}) {
      for (const Operation* operation : *operations) {
        const bool has_transfer = !operation->error && !operation->buffers.empty();
        for (const std::string& row : rows_of(operation->description, operation->sequence)) {
          writer.close_negotiation(row);
          if (operation->sequence != 0 && !has_transfer) writer.forget(row);
        }
      }
    }
  });
}

void Recorder::note_transfer(std::span<const Piece> pieces, Clock::time_point start) const {
  const Description& first = pieces.front().operation->description;
  const std::string_view kind = first.op == ReduceOp::kAdasum ? "ADASUM" : name_of(first.kind);
  const std::string means =
      fmt::format("{}_{}", means_, first.kind == Collective::kBroadcast ? "BCAST" : kind);
  timeline_->write([&](Timeline::Writer& writer) {
    for (const Piece& piece : pieces) {
      const std::string row =
          row_of(piece.operation->description, piece.operation->sequence, piece.index);
      writer.add_transfer(row, kind, means, piece.tensor(), start);
      if (piece.operation->sequence != 0) writer.forget(row);
    }
  });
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

std::vector<std::string> Recorder::rows_of(const Description& description,
                                           std::uint64_t sequence) const {
  std::vector<std::string> rows;
  do {
    rows.push_back(row_of(description, sequence, rows.size()));
  } while (rows.size() < description.tensors.size());
  return rows;
}

}  // namespace hvd
