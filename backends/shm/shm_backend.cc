#include "backends/shm/shm_backend.h"

#include <algorithm>
#include <cstring>
#include <utility>

namespace hvd {
namespace {

// The start of a slot's note. The inline payload follows, and then as much of the message as fits.
struct Label {
  std::uint32_t message_bytes;
  std::uint32_t payload_bytes;
};

const char* as_text(const std::byte* bytes) { return reinterpret_cast<const char*>(bytes); }

}  // namespace

std::size_t ShmRounds::max_payload() const {
  return std::min(kMaxInlinePayload, lockstep_->capacity() / 2);
}

std::size_t ShmRounds::room_for_message(std::size_t payload_bytes) const {
  return Lockstep::kNoteBytes + lockstep_->capacity() - sizeof(Label) - payload_bytes;
}

void ShmRounds::begin(std::string_view message, const InlinePayload& payload,
                      bool /*peers_may_sleep*/) {
  const Label label{static_cast<std::uint32_t>(message.size()),
                    static_cast<std::uint32_t>(payload.bytes.size())};
  char* cursor = reinterpret_cast<char*>(lockstep_->outbox() - Lockstep::kNoteBytes);
  std::memcpy(cursor, &label, sizeof(label));
  cursor += sizeof(label);
  cursor += payload.bytes.copy(cursor, label.payload_bytes);
  const std::size_t fitted = message.copy(cursor, room_for_message(label.payload_bytes));
  lockstep_->post();
  reduction_ = payload.reduction;
  own_overflow_.clear();
  if (fitted < message.size()) own_overflow_ = message.substr(fitted);
}

const RoundResult* ShmRounds::await_end(Deadline deadline) {
  if (!lockstep_->await_all(deadline)) return nullptr;
  result_.messages.clear();
  operands_.clear();
  missing_bytes_.clear();
  bool overflows = false;
  std::size_t payload_bytes = 0;
  for (int peer = 0; peer < lockstep_->size(); ++peer) {
    const char* note = as_text(lockstep_->inbox(peer) - Lockstep::kNoteBytes);
    Label label{};
    std::memcpy(&label, note, sizeof(label));
    const std::size_t fitted =
        std::min<std::size_t>(label.message_bytes, room_for_message(label.payload_bytes));
    payload_bytes = peer == 0 || label.payload_bytes == payload_bytes ? label.payload_bytes : 0;
    operands_.push_back(lockstep_->inbox(peer) - Lockstep::kNoteBytes + sizeof(label));
    result_.messages.emplace_back(note + sizeof(label) + label.payload_bytes, fitted);
    missing_bytes_.push_back(label.message_bytes - fitted);
    overflows |= fitted < label.message_bytes;
  }
  // Reduce now, before further steps overwrite the operands.
  if (sum_.size() < payload_bytes) sum_.resize(payload_bytes);
  if (payload_bytes > 0) reduce(writable_bytes_of(sum_), operands_, payload_bytes, reduction_);
  result_.payload = {sum_.data(), payload_bytes};
  if (overflows) fetch_overflow();
  return &result_;
}

// Every rank is in the round by now and has seen the same lengths, so these steps can block.
void ShmRounds::fetch_overflow() {
  assembled_.assign(result_.messages.begin(), result_.messages.end());
  const std::size_t stride = lockstep_->capacity();
  const std::size_t longest = *std::max_element(missing_bytes_.begin(), missing_bytes_.end());
  for (std::size_t pass = 0; pass < count_passes(longest, stride); ++pass) {
    const Range own = window({0, own_overflow_.size()}, pass, stride);
    std::memcpy(lockstep_->outbox(), own_overflow_.data() + own.offset, own.size);
    lockstep_->exchange();
    for (int peer = 0; peer < lockstep_->size(); ++peer) {
      assembled_[peer].append(as_text(lockstep_->inbox(peer)),
                              window({0, missing_bytes_[peer]}, pass, stride).size);
    }
  }
  result_.messages.assign(assembled_.begin(), assembled_.end());
}

namespace {

// If a rank reads no more than this from its peers, saving a step gains more than sharing the work.
constexpr std::size_t kOneStepBytes = std::size_t{32} << 10;

// Asking where the ranks' tensors lie takes a step, which is negligible from this size on.
constexpr std::size_t kSmallestInPlace = std::size_t{128} << 10;

// The ranges of `total` bytes that lie between those that are `done`.
std::vector<Range> left_over(const std::vector<Range>& done, std::size_t total) {
  std::vector<Range> gaps;
  std::size_t start = 0;
  for (const Range range : done) {
    if (range.offset > start) gaps.push_back({start, range.offset - start});
    start = range.offset + range.size;
  }
  if (total > start) gaps.push_back({start, total - start});
  return gaps;
}

std::vector<int> peers_of(int rank, int size) {
  std::vector<int> peers;
  for (int distance = 1; distance < size; ++distance) peers.push_back((rank + distance) % size);
  return peers;
}

}  // namespace

ShmBackend::ShmBackend(std::shared_ptr<const Segment> segment, int rank, int cores)
    : lockstep_(std::move(segment), rank),
      rounds_(lockstep_),
      rank_(rank),
      size_(lockstep_.size()),
      cores_(cores),
      peers_(peers_of(rank, size_)),
      sources_(size_),
      places_(size_),
      reduce_and_return_(rank, size_) {}

// Every rank reads the inline payloads of all, so their limit falls with the number of ranks.
Backend::Traits ShmBackend::traits() const {
  const std::size_t affordable = kOneStepBytes / std::max(1, size_ - 1);
  return {.name = "shared memory",
          .has_spare_core = cores_ >= 2 * size_,
          .is_within_host = true,
          .max_payload = std::min(room_for_payload(), affordable)};
}

// Never spin when ranks outnumber cores, since the awaited peer needs our core.
void ShmBackend::allow_spinning(bool allowed) {
  lockstep_.set_spinning(allowed && has_core_per_rank());
}

bool ShmBackend::may_be_in_heaps(const InputSpans& input) const {
  return in_place_ && input.size() >= kSmallestInPlace;
}

void ShmBackend::allreduce(const InputSpans& input, const OutputSpans& output,
                           const Reduction& reduction) {
  const auto done = may_be_in_heaps(input) ? in_place_->allreduce(input, output, reduction)
                                           : std::vector<Range>();
  if (done.empty()) return allreduce_in_slots(input, output, reduction);
  InputSpans other_input;
  OutputSpans other_output;
  for (const Range range : left_over(done, input.size())) {
    other_input.add(input, range);
    other_output.add(output, range);
  }
  allreduce_in_slots(other_input, other_output, reduction);
}

void ShmBackend::allreduce_in_slots(const InputSpans& input, const OutputSpans& output,
                                    const Reduction& reduction) {
  if (input.size() == 0) return;
  if (input.size() <= lockstep_.capacity() && input.size() * peers_.size() <= kOneStepBytes) {
    allreduce_in_one_step(input, output, reduction);
  } else {
    allreduce_pipelined(input, output, reduction);
  }
}

void ShmBackend::allreduce_in_one_step(const InputSpans& input, const OutputSpans& output,
                                       const Reduction& reduction) {
  const Range all{0, input.size()};
  pack(input, all, lockstep_.outbox());
  lockstep_.counts().bytes += all.size * size_;
  lockstep_.exchange();
  output.for_each(all, [&](std::byte* result, Range part) {
    reduce_inboxes(input, part, part.offset, result, reduction);
  });
}

// Rank r reduces part r, and writes each window's result over the operands in the peers' slots. Two
// steps later, a rank finds those results in its outbox, and swaps them for the next window.
void ShmBackend::allreduce_pipelined(const InputSpans& input, const OutputSpans& output,
                                     const Reduction& reduction) {
  const Partition parts = Partition::even(input.size(), size_);
  const std::size_t stride = whole_lines(lockstep_.capacity() / size_);
  const std::size_t passes = count_passes(parts.largest(), stride);
  for (std::size_t step = 0;; ++step) {
    for (const int peer : peers_) {
      const Range part = parts.part(peer);
      const Range taken = step < 2 ? Range() : window(part, step - 2, stride);
      const Range given = window(part, step, stride);
      swap_with_slot(lockstep_.outbox() + peer * stride, output, taken, input, given);
      lockstep_.counts().bytes += taken.size + given.size;
    }
    if (step > passes) return;
    lockstep_.exchange();
    for (const int peer : peers_) places_[peer] = lockstep_.inbox(peer) + rank_ * stride;
    const Range own = window(parts.part(rank_), step, stride);
    reduce_and_return_(input, output, own, places_, reduction);
    lockstep_.counts().bytes += 2 * own.size * peers_.size();
  }
}

void ShmBackend::reducescatter(const InputSpans& input, const Partition& parts,
                               const OutputSpans& output, const Reduction& reduction) {
  const auto done = may_be_in_heaps(input)
                        ? in_place_->reducescatter(input, parts, output, reduction)
                        : std::vector<Range>();
  if (done.empty()) return reducescatter_in_slots(input, parts, output, reduction);
  const std::vector<Range> ranges = left_over(done, input.size());
  InputSpans other_input;
  Partition other_parts;
  OutputSpans other_output;
  for (int rank = 0; rank < size_; ++rank) {
    for (const Range range : ranges) {
      const Range common = overlap(parts.part(rank), range);
      if (common.size == 0) continue;
      other_input.add(input, common);
      if (rank == rank_) other_output.add(output, within(parts.part(rank), range));
    }
    other_parts.add(other_input.size() - other_parts.total());
  }
  reducescatter_in_slots(other_input, other_parts, other_output, reduction);
}

void ShmBackend::reducescatter_in_slots(const InputSpans& input, const Partition& parts,
                                        const OutputSpans& output, const Reduction& reduction) {
  const std::size_t stride = whole_lines(lockstep_.capacity() / size_);
  const std::size_t passes = count_passes(parts.largest(), stride);
  for (std::size_t pass = 0; pass < passes; ++pass) {
    for (const int peer : peers_) {
      give(input, window(parts.part(peer), pass, stride), lockstep_.outbox() + peer * stride);
    }
    lockstep_.exchange();
    const Range own = window(parts.part(rank_), pass, stride);
    output.for_each({pass * stride, own.size}, [&](std::byte* result, Range part) {
      reduce_inboxes(input, {own.offset + part.offset, part.size}, rank_ * stride + part.offset,
                     result, reduction);
    });
  }
}

void ShmBackend::allgather(const InputSpans& input, const OutputSpans& output,
                           const Partition& parts) {
  const std::size_t stride = lockstep_.capacity();
  const std::size_t passes = count_passes(parts.largest(), stride);
  for (std::size_t pass = 0; pass < passes; ++pass) {
    const Range own = window({0, input.size()}, pass, stride);
    give_and_keep(input, own, lockstep_.outbox(), output, parts.part(rank_).offset + own.offset);
    lockstep_.exchange();
    for (const int peer : peers_) {
      take(lockstep_.inbox(peer), output, window(parts.part(peer), pass, stride));
    }
  }
}

void ShmBackend::broadcast(const InputSpans& input, const OutputSpans& output, int root) {
  const std::size_t stride = lockstep_.capacity();
  for (std::size_t pass = 0; pass < count_passes(output.size(), stride); ++pass) {
    const Range range = window({0, output.size()}, pass, stride);
    if (rank_ == root) give_and_keep(input, range, lockstep_.outbox(), output, range.offset);
    lockstep_.exchange();
    if (rank_ != root) take(lockstep_.inbox(root), output, range);
  }
}

// Even windows go through the sender's outbox. The receiver swaps each for an odd window of its
// own, which the sender finds there two steps later.
void ShmBackend::alltoall(const InputSpans& input, const Partition& sent, const OutputSpans& output,
                          const Partition& received) {
  const std::size_t stride = whole_lines(lockstep_.capacity() / size_);
  // No rank knows the size of every part, so each posts its number of windows, and all use the
  // largest.
  std::size_t windows = count_passes(sent.largest(), stride);
  std::memcpy(lockstep_.outbox() - sizeof(windows), &windows, sizeof(windows));
  for (std::size_t even = 0;; even += 2) {
    for (const int peer : peers_) {
      swap_with_slot(lockstep_.outbox() + peer * stride, output,
                     even < 4 ? Range() : window(received.part(peer), even - 3, stride), input,
                     window(sent.part(peer), even, stride));
    }
    if (even > windows) break;
    lockstep_.exchange();
    for (const int peer : peers_) {
      std::size_t noted = 0;
      if (even == 0) std::memcpy(&noted, lockstep_.inbox(peer) - sizeof(noted), sizeof(noted));
      windows = std::max(windows, noted);
      swap_with_slot(lockstep_.inbox(peer) + rank_ * stride, output,
                     window(received.part(peer), even, stride), input,
                     window(sent.part(peer), even + 1, stride));
    }
  }
  keep(input, sent.part(rank_), output, received.part(rank_).offset);
}

void ShmBackend::reduce_inboxes(const InputSpans& input, Range range, std::size_t offset,
                                std::byte* result, const Reduction& reduction) {
  input.for_each(range, [&](const std::byte* own, Range part) {
    for (const int peer : peers_) sources_[peer] = lockstep_.inbox(peer) + offset + part.offset;
    sources_[rank_] = own;
    reduce(result + part.offset, sources_, part.size, reduction);
  });
}

}  // namespace hvd
