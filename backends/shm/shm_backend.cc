#include "backends/shm/shm_backend.h"

#include <algorithm>
#include <cstring>
#include <utility>

namespace hvd {
namespace {

// While a rank would read no more than this from its peers, saving a step beats sharing the work.
constexpr std::size_t kOneStepBytes = std::size_t{32} << 10;

}  // namespace

ShmBackend::ShmBackend(std::shared_ptr<const Segment> segment, int rank, int cores)
    : lockstep_(std::move(segment), rank),
      rounds_(lockstep_),
      rank_(rank),
      size_(lockstep_.size()),
      cores_(cores),
      sources_(size_) {
  for (int distance = 1; distance < size_; ++distance) peers_.push_back((rank + distance) % size_);
}

Backend::Traits ShmBackend::traits() const {
  return {.name = "shared memory",
          .callers_may_drive = true,
          .has_spare_core = cores_ >= 2 * size_,
          .max_cargo = rounds_.max_cargo()};
}

// When ranks outnumber cores, the peer that we would spin for needs our core.
void ShmBackend::allow_spinning(bool allowed) {
  lockstep_.set_spinning(allowed && cores_ >= size_);
}

void ShmBackend::allreduce(const InputSpans& input, const OutputSpans& output,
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
  lockstep_.exchange();
  output.for_each(all, [&](std::byte* result, Range part) {
    reduce_inboxes(input, part, part.offset, result, reduction);
  });
}

// Rank r reduces part r. Each step deals out one window, reduces the one before it, and collects
// the results of the one before that.
void ShmBackend::allreduce_pipelined(const InputSpans& input, const OutputSpans& output,
                                     const Reduction& reduction) {
  const Partition parts = Partition::even(input.size(), size_);
  const std::size_t stride = whole_lines(lockstep_.capacity() / size_);
  const std::size_t passes = count_passes(parts.largest(), stride);
  // A rank deals nothing to itself, which leaves that place in its outbox for its result.
  const std::size_t own_place = rank_ * stride;
  for (std::size_t step = 0; step <= passes; ++step) {
    if (step > 0) {
      const Range own = window(parts.part(rank_), step - 1, stride);
      std::byte* result = lockstep_.outbox() + own_place;
      reduce_inboxes(input, own, own_place, result, reduction);
      unpack(result, output, own);
    }
    deal(input, parts, step, stride);
    lockstep_.exchange();
    if (step == 0) continue;
    for (const int peer : peers_) {
      unpack(lockstep_.inbox(peer) + peer * stride, output,
             window(parts.part(peer), step - 1, stride));
    }
  }
}

void ShmBackend::reducescatter(const InputSpans& input, const Partition& parts,
                               const OutputSpans& output, const Reduction& reduction) {
  const std::size_t stride = whole_lines(lockstep_.capacity() / size_);
  const std::size_t passes = count_passes(parts.largest(), stride);
  for (std::size_t pass = 0; pass < passes; ++pass) {
    deal(input, parts, pass, stride);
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
    pack(input, own, lockstep_.outbox());
    copy(input, own, output, parts.part(rank_).offset + own.offset);
    lockstep_.exchange();
    collect(output, parts, pass, stride, 0);
  }
}

void ShmBackend::broadcast(const InputSpans& input, const OutputSpans& output, int root) {
  const std::size_t stride = lockstep_.capacity();
  for (std::size_t pass = 0; pass < count_passes(output.size(), stride); ++pass) {
    const Range range = window({0, output.size()}, pass, stride);
    if (rank_ == root) pack(input, range, lockstep_.outbox());
    lockstep_.exchange();
    if (rank_ == root) {
      copy(input, range, output, range.offset);
    } else {
      unpack(lockstep_.inbox(root), output, range);
    }
  }
}

void ShmBackend::alltoall(const InputSpans& input, const Partition& sent, const OutputSpans& output,
                          const Partition& received) {
  const std::size_t stride = whole_lines(lockstep_.capacity() / size_);
  // No rank knows every part, so each notes how many passes it needs and all take the most.
  std::size_t passes = std::max<std::size_t>(1, count_passes(sent.largest(), stride));
  for (std::size_t pass = 0; pass < passes; ++pass) {
    std::memcpy(lockstep_.outbox() - sizeof(passes), &passes, sizeof(passes));
    deal(input, sent, pass, stride);
    lockstep_.exchange();
    for (const int peer : peers_) {
      std::size_t needed = 0;
      std::memcpy(&needed, lockstep_.inbox(peer) - sizeof(needed), sizeof(needed));
      passes = std::max(passes, needed);
    }
    collect(output, received, pass, stride, rank_ * stride);
  }
  copy(input, sent.part(rank_), output, received.part(rank_).offset);
}

void ShmBackend::deal(const InputSpans& input, const Partition& parts, std::size_t pass,
                      std::size_t stride) {
  for (const int peer : peers_) {
    pack(input, window(parts.part(peer), pass, stride), lockstep_.outbox() + peer * stride);
  }
}

void ShmBackend::reduce_inboxes(const InputSpans& input, Range range, std::size_t offset,
                                std::byte* result, const Reduction& reduction) {
  input.for_each(range, [&](const std::byte* own, Range part) {
    for (const int peer : peers_) sources_[peer] = lockstep_.inbox(peer) + offset + part.offset;
    sources_[rank_] = own;
    reduce(result + part.offset, sources_, part.size, reduction);
  });
}

void ShmBackend::collect(const OutputSpans& output, const Partition& parts, std::size_t pass,
                         std::size_t stride, std::size_t offset) {
  for (const int peer : peers_) {
    unpack(lockstep_.inbox(peer) + offset, output, window(parts.part(peer), pass, stride));
  }
}

}  // namespace hvd
