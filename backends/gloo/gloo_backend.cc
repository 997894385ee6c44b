#include "backends/gloo/gloo_backend.h"

#include <algorithm>
#include <array>
#include <bit>
#include <utility>

namespace hvd {
namespace {

// Below this a round trip costs more than the bytes, so half the steps beat half the traffic.
constexpr std::size_t kLatencyBoundBytes = std::size_t{64} << 10;

std::span<std::byte> cut(std::span<std::byte> bytes, Range range) {
  return bytes.subspan(range.offset, range.size);
}

}  // namespace

GlooBackend::GlooBackend(const Group& group, MergeMessages merge, const InterruptCheck& check,
                         std::size_t chunk_bytes)
    : rank_(group.rank),
      size_(group.size()),
      chunk_bytes_(chunk_bytes),
      cube_(size_),
      mesh_(group),
      rounds_(mesh_, cube_, std::move(merge)),
      pairwise_(mesh_, {rank_}, chunk_bytes) {
  mesh_.connect(cube_.neighbours(rank_), check);
  // Without this a quick rank could be gone again while its peer is still connecting.
  group.session->vote(group.name + "/gloo/connected", size_, "", check);
}

void GlooBackend::allreduce(const InputSpans& input, const OutputSpans& output,
                            const Reduction& reduction) {
  for (std::size_t pass = 0; pass < count_passes(input.size(), chunk_bytes_); ++pass) {
    const Range range = window({0, input.size()}, pass, chunk_bytes_);
    const Bytes work = workspace(output, range);
    pack(input, range, work.data());
    enter_reduction(work, reduction);
    if (cube_.is_guest(rank_)) {
      // Our host acts for us.
    } else if (range.size <= std::min(kLatencyBoundBytes, chunk_bytes_ / 2)) {
      reduce_whole(work, reduction);
    } else {
      const Partition blocks = Partition::even(range.size, cube_.corners());
      reduce_by_halving(work, blocks, reduction);
      gather_by_doubling(work, blocks);
    }
    pass_to_guest(work);
    unpack(work.data(), output, range);
  }
}

void GlooBackend::reducescatter(const InputSpans& input, const Partition& parts,
                                const OutputSpans& output, const Reduction& reduction) {
  const std::size_t stride = stride_per_rank();
  const std::size_t passes = count_passes(parts.largest(), stride);
  for (std::size_t pass = 0; pass < passes; ++pass) {
    const Arrangement places = arrange(parts, pass);
    const Bytes work = borrow(work_, places.blocks.total());
    for (int rank = 0; rank < size_; ++rank) {
      pack(input, window(parts.part(rank), pass, stride), cut(work, places.of_rank[rank]).data());
    }
    enter_reduction(work, reduction);
    if (!cube_.is_guest(rank_)) reduce_by_halving(work, places.blocks, reduction);
    const int guest = std::max(rank_, cube_.companion(rank_).value_or(rank_));
    pass_to_guest(cut(work, places.of_rank[guest]));
    const Bytes own = cut(work, places.of_rank[rank_]);
    unpack(own.data(), output, {pass * stride, own.size()});
  }
}

void GlooBackend::allgather(const InputSpans& input, const OutputSpans& output,
                            const Partition& parts) {
  const std::size_t stride = stride_per_rank();
  const std::size_t passes = count_passes(parts.largest(), stride);
  const auto companion = cube_.companion(rank_);
  for (std::size_t pass = 0; pass < passes; ++pass) {
    const Arrangement places = arrange(parts, pass);
    const Bytes work = borrow(work_, places.blocks.total());
    const Bytes own = cut(work, places.of_rank[rank_]);
    pack(input, {pass * stride, own.size()}, own.data());
    if (companion && cube_.is_guest(rank_)) {
      mesh_.send_now(*companion, own);
    } else {
      if (companion) mesh_.receive_now(*companion, cut(work, places.of_rank[*companion]));
      gather_by_doubling(work, places.blocks);
    }
    pass_to_guest(work);
    for (int rank = 0; rank < size_; ++rank) {
      unpack(cut(work, places.of_rank[rank]).data(), output,
             window(parts.part(rank), pass, stride));
    }
  }
}

void GlooBackend::broadcast(const InputSpans& input, const OutputSpans& output, int root) {
  for (std::size_t pass = 0; pass < count_passes(output.size(), chunk_bytes_); ++pass) {
    const Range range = window({0, output.size()}, pass, chunk_bytes_);
    const Bytes work = workspace(output, range);
    if (rank_ == root) pack(input, range, work.data());
    spread(work, root);
    unpack(work.data(), output, range);
  }
}

void GlooBackend::alltoall(const InputSpans& input, const Partition& sent,
                           const OutputSpans& output, const Partition& received) {
  if (pairwise_.connect()) barrier();  // As in the constructor.
  copy(input, sent.part(rank_), output, received.part(rank_).offset);
  pairwise_.exchange(input, sent, output, received);
}

void GlooBackend::barrier() {
  std::byte token{};
  allreduce({&token, 1}, {&token, 1}, {.type = DataType::kUint8});
}

std::size_t GlooBackend::stride_per_rank() const {
  return std::max(kCacheLine, whole_lines(chunk_bytes_ / size_));
}

GlooBackend::Arrangement GlooBackend::arrange(const Partition& parts, std::size_t pass) const {
  Arrangement places{.of_rank = std::vector<Range>(size_)};
  std::size_t offset = 0;
  for (int block = 0; block < cube_.corners(); ++block) {
    const int host = cube_.rank_at(cube_.block_of(block));
    for (int rank = host; rank <= cube_.companion(host).value_or(host); ++rank) {
      places.of_rank[rank] = {offset, window(parts.part(rank), pass, stride_per_rank()).size};
      offset += places.of_rank[rank].size;
    }
    places.blocks.add(offset - places.blocks.total());
  }
  return places;
}

GlooBackend::Bytes GlooBackend::workspace(const OutputSpans& output, Range range) {
  std::byte* in_place = output.contiguous(range);
  return in_place != nullptr ? Bytes(in_place, range.size) : borrow(work_, range.size);
}

void GlooBackend::enter_reduction(Bytes work, const Reduction& reduction) {
  if (size_ == 1 || reduction.prescale != 1) {
    const std::array<const std::byte*, 1> own{work.data()};
    reduce(work.data(), own, work.size(), size_ == 1 ? reduction : reduction.without_postscale());
  }
  const auto companion = cube_.companion(rank_);
  if (!companion) return;
  if (cube_.is_guest(rank_)) {
    mesh_.send_now(*companion, work);
    return;
  }
  const Bytes theirs = borrow(scratch_, work.size());
  mesh_.receive_now(*companion, theirs);
  const std::array<const std::byte*, 2> both{work.data(), theirs.data()};
  reduce(work.data(), both, work.size(), {reduction.type, reduction.op});
}

void GlooBackend::reduce_whole(Bytes work, const Reduction& reduction) {
  for (int dimension = 0; dimension < cube_.dimensions(); ++dimension) {
    trade(dimension, work, work, reduction);
  }
}

void GlooBackend::reduce_by_halving(Bytes work, const Partition& blocks,
                                    const Reduction& reduction) {
  const int own_block = cube_.block_of(cube_.corner_of(rank_));
  for (int dimension = 0; dimension < cube_.dimensions(); ++dimension) {
    const int count = cube_.corners() >> (dimension + 1);
    const int kept = own_block / count * count;
    trade(dimension, cut(work, blocks.parts(kept ^ count, count)),
          cut(work, blocks.parts(kept, count)), reduction);
  }
}

void GlooBackend::gather_by_doubling(Bytes work, const Partition& blocks) {
  const int own_block = cube_.block_of(cube_.corner_of(rank_));
  for (int dimension = cube_.dimensions() - 1; dimension >= 0; --dimension) {
    const int count = cube_.corners() >> (dimension + 1);
    const int held = own_block / count * count;
    const int partner = cube_.partner(rank_, dimension);
    mesh_.exchange(partner, cut(work, blocks.parts(held, count)), partner,
                   cut(work, blocks.parts(held ^ count, count)));
  }
}

void GlooBackend::trade(int dimension, Bytes given, Bytes kept, const Reduction& reduction) {
  const int partner = cube_.partner(rank_, dimension);
  const Bytes theirs = borrow(scratch_, kept.size());
  mesh_.exchange(partner, given, partner, theirs);
  // The lower rank's operand comes first on both sides, which matters for NaN and signed zeros.
  std::array<const std::byte*, 2> both{kept.data(), theirs.data()};
  if (partner < rank_) std::swap(both[0], both[1]);
  const bool is_last = dimension == cube_.dimensions() - 1;
  reduce(kept.data(), both, kept.size(),
         is_last ? reduction.without_prescale() : Reduction{reduction.type, reduction.op});
}

void GlooBackend::pass_to_guest(Bytes bytes) {
  const auto companion = cube_.companion(rank_);
  if (!companion) return;
  if (cube_.is_guest(rank_)) {
    mesh_.receive_now(*companion, bytes);
  } else {
    mesh_.send_now(*companion, bytes);
  }
}

// A binomial tree from the root's corner.
void GlooBackend::spread(Bytes bytes, int root) {
  const int root_corner = cube_.corner_of(root);
  const bool comes_from_our_guest = cube_.is_guest(root) && cube_.corner_of(rank_) == root_corner;
  if (comes_from_our_guest && rank_ == root) mesh_.send_now(cube_.rank_at(root_corner), bytes);
  if (comes_from_our_guest && rank_ != root) mesh_.receive_now(root, bytes);
  if (!cube_.is_guest(rank_)) {
    const auto distance = static_cast<unsigned>(cube_.corner_of(rank_) ^ root_corner);
    const auto first_own = static_cast<int>(std::bit_width(distance));
    if (distance > 0) mesh_.receive_now(cube_.partner(rank_, first_own - 1), bytes);
    for (int dimension = first_own; dimension < cube_.dimensions(); ++dimension) {
      mesh_.send_now(cube_.partner(rank_, dimension), bytes);
    }
  }
  if (!comes_from_our_guest) pass_to_guest(bytes);
}

}  // namespace hvd
