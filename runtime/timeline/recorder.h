// Records one process set's negotiations and transfers on the timeline. While that is off, it only
// reads a flag.
#pragma once

#include <span>
#include <string>
#include <string_view>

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

  void note_submitted(const Operation& operation) const;
  void note_round() const;
  // Before the negotiator concludes the round.
  void note_heard(const Negotiator& negotiator, std::span<const std::string_view> messages) const;
  void note_decisions(const Decisions& decisions) const;
  // Ends the operations' negotiations, whether or not they have succeeded.
  void note_negotiated(std::span<Operation* const> operations) const;
  // For a send or a receive that has just ended.
  void note_message(const Operation& operation, bool has_moved) const;

  template <typename Transfer>
  void record_transfer(std::span<const Piece> pieces, Transfer transfer) const {
    if (!is_on()) return transfer();
    const Clock::time_point start = Clock::now();
    transfer();
    note_transfer(pieces, start);
  }

 private:
  void add_to_rows(TimelineEvent event, const Description& description,
                   std::uint64_t sequence) const;
  void note_transfer(std::span<const Piece> pieces, Clock::time_point start) const;
  std::string row_of(const Description& description, std::uint64_t sequence,
                     std::size_t tensor) const;

  Timeline* timeline_;
  int process_set_;
  std::string_view means_;
};

}  // namespace hvd
