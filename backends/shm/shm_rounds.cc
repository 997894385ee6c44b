#include "backends/shm/shm_rounds.h"

#include <algorithm>
#include <cstring>

#include "backends/cargo.h"

namespace hvd {
namespace {

// The start of a slot's note. The inline payload follows, and then as much of the message as fits.
struct Label {
  std::uint32_t message_bytes;
  std::uint32_t cargo_bytes;
};

const char* as_text(const std::byte* bytes) { return reinterpret_cast<const char*>(bytes); }

}  // namespace

std::size_t ShmRounds::max_cargo() const { return std::min(kMaxCargo, lockstep_->capacity() / 2); }

std::size_t ShmRounds::room_for_message(std::size_t cargo_bytes) const {
  return Lockstep::kNoteBytes + lockstep_->capacity() - sizeof(Label) - cargo_bytes;
}

void ShmRounds::begin(std::string_view message, const Cargo& cargo, bool /*peers_may_sleep*/) {
  const Label label{static_cast<std::uint32_t>(message.size()),
                    static_cast<std::uint32_t>(cargo.bytes.size())};
  char* cursor = reinterpret_cast<char*>(lockstep_->outbox() - Lockstep::kNoteBytes);
  std::memcpy(cursor, &label, sizeof(label));
  cursor += sizeof(label);
  cursor += cargo.bytes.copy(cursor, label.cargo_bytes);
  const std::size_t fitted = message.copy(cursor, room_for_message(label.cargo_bytes));
  lockstep_->post();
  reduction_ = cargo.reduction;
  own_overflow_ = message.substr(fitted);
}

const RoundResult* ShmRounds::await_end(Deadline deadline) {
  if (!lockstep_->await_all(deadline)) return nullptr;
  result_.messages.clear();
  operands_.clear();
  missing_bytes_.clear();
  bool overflows = false;
  std::size_t cargo_bytes = 0;
  for (int peer = 0; peer < lockstep_->size(); ++peer) {
    const char* note = as_text(lockstep_->inbox(peer) - Lockstep::kNoteBytes);
    Label label{};
    std::memcpy(&label, note, sizeof(label));
    const std::size_t fitted =
        std::min<std::size_t>(label.message_bytes, room_for_message(label.cargo_bytes));
    cargo_bytes = peer == 0 || label.cargo_bytes == cargo_bytes ? label.cargo_bytes : 0;
    operands_.push_back(lockstep_->inbox(peer) - Lockstep::kNoteBytes + sizeof(label));
    result_.messages.emplace_back(note + sizeof(label) + label.cargo_bytes, fitted);
    missing_bytes_.push_back(label.message_bytes - fitted);
    overflows |= fitted < label.message_bytes;
  }
  // Reduce now, before further steps overwrite the operands.
  if (sum_.size() < cargo_bytes) sum_.resize(cargo_bytes);
  if (cargo_bytes > 0) reduce(writable_bytes_of(sum_), operands_, cargo_bytes, reduction_);
  result_.cargo = {sum_.data(), cargo_bytes};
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

}  // namespace hvd
