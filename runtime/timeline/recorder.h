// Records one process set's negotiations and transfers on the timeline. While that is off, it only
// reads a flag.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/negotiation/negotiator.h"
#include "runtime/negotiation/operation.h"
#include "runtime/timeline/timeline.h"

namespace hvd {

class Recorder {
 public:
  // The timeline must outlive it. `backend` is the backend's display name.
  Recorder(Timeline& timeline, int process_set, std::string_view backend);

  // A recorder for transfers that bypass the backend. `means` names their transport, in capitals.
  Recorder through(std::string_view means) const {
    Recorder other = *this;
    other.means_ = means;
    return other;
  }

  bool is_on() const { return timeline_->is_on(); }

  void note_announced(std::span<Operation* const> operations) const;
  // Before the negotiator concludes the round.
  void note_heard(const Negotiator& negotiator, std::span<const std::string_view> messages) const;
  void note_decisions(const Decisions& decisions) const;

  template <typename Transfer>
  void record_transfer(std::span<const Piece> pieces, Transfer transfer) const {
    if (!is_on()) return transfer();
    const Clock::time_point start = Clock::now();
    transfer();
    note_transfer(pieces, start);
  }

 private:
  void note_transfer(std::span<const Piece> pieces, Clock::time_point start) const;
  std::string row_of(const Description& description, std::uint64_t sequence,
                     std::size_t tensor) const;
  // One row for each tensor, or a single row for an operation without tensors.
  std::vector<std::string> rows_of(const Description& description, std::uint64_t sequence) const;

  Timeline* timeline_;
  int process_set_;
  std::string_view means_;
};

}  // namespace hvd
