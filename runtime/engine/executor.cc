#include "runtime/engine/executor.h"

#include <fmt/core.h>

#include <cstring>
#include <functional>
#include <map>
#include <tuple>
#include <utility>

#include "backends/algorithms/averages.h"
#include "backends/reduce/integers.h"
#include "backends/reduce/neutral.h"

namespace hvd {
namespace {

// Pieces can share a transfer if this is equal.
using Family = std::tuple<Collective, DataType, ReduceOp, double, double, int, bool>;

Family family_of(const Piece& piece) {
  const Description& description = piece.operation->description;
  const bool reduces =
      description.kind == Collective::kAllreduce || description.kind == Collective::kReducescatter;
  return {description.kind,
          reduces ? piece.tensor().type : DataType::kUint8,
          description.op,
          description.prescale,
          description.postscale,
          description.root,
          piece.operation->has_stand_ins};
}

// Row counts may differ between ranks, so they must not affect the batches.
std::size_t agreed_bytes(const Piece& piece) {
  const Buffers& buffers = piece.buffers();
  return has_free_rows(piece.operation->description.kind) ? buffers.row_bytes : buffers.bytes;
}

// The most memory that a rank in join() allocates for the other ranks' tensors.
constexpr std::size_t kStandInWindowBytes = std::size_t{8} << 20;
// Adasum holds up to six times this much. Larger data is transferred again for each level of its
// tree, which is cheap only in shared memory.
constexpr std::size_t kAdasumWindowBytes = std::size_t{2} << 20;

using RowCounts = std::vector<std::int64_t>;

InputSpans as_input(const RowCounts& rows) {
  return {std::as_bytes(std::span(rows)).data(), std::span(rows).size_bytes()};
}

OutputSpans as_output(RowCounts& rows) {
  return {std::as_writable_bytes(std::span(rows)).data(), std::span(rows).size_bytes()};
}

Partition in_bytes(const RowCounts& rows, std::size_t row_bytes) {
  Partition parts;
  for (const std::int64_t count : rows) parts.add(count * row_bytes);
  return parts;
}

Partition counts_per_rank(std::size_t counts, int size) {
  return in_bytes(RowCounts(size, static_cast<std::int64_t>(counts)), sizeof(std::int64_t));
}

// Allocates the piece's output, with room for the sum of `rows`.
void allocate_output(const Piece& piece, const RowCounts& rows) {
  Buffers& buffers = piece.buffers();
  std::vector<std::int64_t> shape = piece.tensor().shape;
  shape.front() = 0;
  std::int64_t bytes = 0;
  bool overflows = false;
  for (const std::int64_t count : rows) {
    overflows |= __builtin_add_overflow(shape.front(), count, &shape.front());
  }
  overflows |= __builtin_mul_overflow(shape.front(), buffers.row_bytes, &bytes);
  void* memory = overflows ? nullptr : piece.operation->allocate(piece.index, shape, bytes);
  if (overflows || (memory == nullptr && bytes > 0)) {
    throw Error(ErrorKind::kSystem,
                fmt::format("cannot allocate the result of {}: {} rows of {} bytes",
                            piece.operation->label(), shape.front(), buffers.row_bytes));
  }
  buffers.output = static_cast<std::byte*>(memory);
}

}  // namespace

Executor::Executor(Backend& backend, const Membership& members, std::size_t fusion_threshold,
                   Recorder recorder)
    : backend_(&backend),
      members_(&members),
      recorder_(std::move(recorder)),
      rank_(members.own_index().value()),
      size_(members.size()),
      fusion_threshold_(fusion_threshold) {}

// A barrier has no tensors, and so no batch: it is complete once all ranks have announced it.
void Executor::run(std::span<Operation* const> operations) {
  for (const Batch& batch : fuse(operations, fusion_threshold_)) {
    recorder_.record_transfer(batch, [&] { transfer(batch, *backend_); });
  }
}

std::vector<Batch> fuse(std::span<Operation* const> operations, std::size_t threshold,
                        std::size_t alone_from) {
  struct OpenBatch {
    std::size_t index;
    std::size_t room;
  };
  std::vector<Batch> batches;
  std::map<Family, OpenBatch> open;
  auto entry = open.end();
  for (Operation* operation : operations) {
    if (operation->error) continue;
    for (std::size_t index = 0; index < operation->buffers.size(); ++index) {
      const Piece piece{operation, index};
      const std::size_t bytes = agreed_bytes(piece);
      if (bytes >= std::min(threshold, alone_from) ||
          operation->description.kind == Collective::kAlltoall) {
        batches.push_back({piece});
        continue;
      }
      // A piece is usually of the same family as the one before it.
      const Family family = family_of(piece);
      bool is_new = false;
      if (entry == open.end() || entry->first != family)
        std::tie(entry, is_new) = open.try_emplace(family);
      OpenBatch& batch = entry->second;
      if (is_new || bytes > batch.room) {
        batch = {batches.size(), threshold};
        batches.emplace_back();
      } else if (batch.index + 1 < batches.size()) {
        // It moves to the end, and leaves an empty batch behind.
        batches.push_back(std::exchange(batches[batch.index], {}));
        batch.index = batches.size() - 1;
      }
      batches.back().push_back(piece);
      batch.room -= bytes;
    }
  }
  std::erase_if(batches, std::mem_fn(&Batch::empty));
  return batches;
}

void Executor::transfer(const Batch& batch, Collectives& transport,
                        std::size_t max_gathered_bytes) {
  transport_ = &transport;
  input_.clear();
  output_.clear();
  const Description& first = batch.front().operation->description;
  switch (first.kind) {
    case Collective::kAllreduce:
      return allreduce(batch);
    case Collective::kReducescatter:
      return reducescatter(batch);
    case Collective::kAllgather:
      return allgather(batch, max_gathered_bytes);
    case Collective::kAlltoall:
      return alltoall(batch.front());
    case Collective::kBroadcast:
      return broadcast(batch, first.root);
    // The first three have no tensors, and the last two do not go through an engine.
    case Collective::kBarrier:
    case Collective::kJoin:
    case Collective::kAgreement:
    case Collective::kSend:
    case Collective::kReceive:
      break;
  }
}

// ---- Allreduce ----

void Executor::allreduce(const Batch& batch) {
  const Reduction reduction = reduction_of(batch.front());
  if (reduction.op == ReduceOp::kAdasum) {
    // Staged GPU tensors must get the same result as through NCCL, which averages within each host.
    const bool averages_hosts = batch.front().operation->description.is_on_gpu;
    return adasum(*backend_, rank_, size_, adasum_tensors_of(batch), reduction,
                  averages_hosts ? members_->hosts : std::span<const int>(),
                  backend_->traits().is_within_host ? kAdasumWindowBytes : SIZE_MAX);
  }
  const bool scales_beforehand = this->scales_beforehand(batch.front());
  for (const Piece& piece : batch) {
    const Buffers& buffers = piece.buffers();
    if (scales_beforehand && !piece.operation->is_stand_in) {
      reduce(buffers.output, {&buffers.input, 1}, buffers.bytes, reduction.without_postscale());
    }
  }
  const Reduction remaining = scales_beforehand ? reduction.without_prescale() : reduction;
  const Operation& first = *batch.front().operation;
  if (first.has_stand_ins && !first.description.is_on_gpu) {
    return allreduce_in_windows(batch, remaining, scales_beforehand);
  }
  for (const Piece& piece : batch) {
    const Buffers& buffers = piece.buffers();
    input_.add(scales_beforehand ? buffers.output : buffers.input, buffers.bytes);
    output_.add(buffers.output, buffers.bytes);
  }
  if (transport_ != backend_) return transport_->allreduce(input_, output_, remaining);
  hvd::allreduce(*backend_, input_, output_, remaining);
}

// For an allreduce with ranks in join(). Their stand-ins have no memory, so each window reuses one
// buffer of neutral elements.
void Executor::allreduce_in_windows(const Batch& batch, const Reduction& reduction,
                                    bool reads_outputs) {
  std::vector<std::byte> neutral;
  const auto flush = [&] {
    hvd::allreduce(*backend_, input_, output_, reduction);
    input_.clear();
    output_.clear();
  };
  for (const Piece& piece : batch) {
    const Buffers& buffers = piece.buffers();
    for (std::size_t done = 0; done < buffers.bytes;) {
      const std::size_t size = std::min(buffers.bytes - done, kStandInWindowBytes - input_.size());
      if (piece.operation->is_stand_in) {
        neutral.reserve(kStandInWindowBytes);  // So that it never moves.
        const auto room = borrow(neutral, input_.size() + size).last(size);
        fill_neutral(room, reduction.type, reduction.op);
        input_.add(room.data(), size);
        output_.add(room.data(), size);
      } else {
        input_.add((reads_outputs ? buffers.output : buffers.input) + done, size);
        output_.add(buffers.output + done, size);
      }
      done += size;
      if (input_.size() == kStandInWindowBytes) flush();
    }
  }
  flush();
}

Reduction Executor::reduction_of(const Piece& piece) const {
  const Description& description = piece.operation->description;
  Reduction reduction{piece.tensor().type, description.op, description.prescale,
                      description.postscale};
  if (reduction.op != ReduceOp::kAverage) return reduction;
  reduction.divisor = size_;
  // A prescaled input might overflow float16, so both factors apply in the last step, in float32.
  if (reduction.type == DataType::kFloat16) {
    reduction.postscale *= std::exchange(reduction.prescale, 1);
  }
  return reduction;
}

// Scaling would change a stand-in's neutral element, unless that is zero.
bool Executor::scales_beforehand(const Piece& piece) const {
  const Reduction reduction = reduction_of(piece);
  return piece.operation->has_stand_ins && reduction.prescale != 1 &&
         reduction.op != ReduceOp::kSum && reduction.op != ReduceOp::kAverage &&
         reduction.op != ReduceOp::kAdasum;
}

std::vector<AdasumTensor> adasum_tensors_of(const Batch& batch) {
  std::vector<AdasumTensor> tensors;
  for (const Piece& piece : batch) {
    tensors.push_back({piece.buffers().input, piece.buffers().output, piece.buffers().bytes});
  }
  return tensors;
}

// ---- What a lone operation sends along with its round ----

InlinePayload Executor::payload_for(Operation& operation, std::size_t max_bytes) {
  const Description& description = operation.description;
  if (has_free_rows(description.kind)) return rows_as_payload(operation, max_bytes);
  if (description.kind != Collective::kAllreduce || description.op == ReduceOp::kAdasum) return {};
  const Piece piece{&operation, 0};
  const Buffers& buffers = piece.buffers();
  if (buffers.bytes > max_bytes) return {};
  const Reduction reduction = reduction_of(piece);
  const Accumulator accumulator = accumulator_for(reduction);
  if (accumulator == Accumulator::kNone) {
    return {{reinterpret_cast<const char*>(buffers.input), buffers.bytes}, reduction};
  }
  const std::size_t count = buffers.bytes / size_of(reduction.type);
  if (count * size_of(accumulator) > max_bytes) return {};
  wide_payload_.resize(count * size_of(accumulator));
  widen_integers(buffers.input, writable_bytes_of(wide_payload_), count, reduction);
  return {wide_payload_, sum_of(accumulator)};
}

// Each rank fills in its own counts and leaves zeros for the others, so the sum has them all. That
// saves a step, which matters only between hosts.
InlinePayload Executor::rows_as_payload(const Operation& operation, std::size_t max_bytes) {
  const std::vector<std::int64_t>& shape = operation.description.tensors.front().shape;
  if (backend_->traits().is_within_host || shape.empty()) return {};
  const bool is_alltoall = operation.description.kind == Collective::kAlltoall;
  const auto own = std::as_bytes(is_alltoall ? operation.send_rows : std::span(shape).first(1));
  if (own.size() * size_ > max_bytes) return {};
  wide_payload_.assign(own.size() * size_, '\0');
  std::memcpy(&wide_payload_[own.size() * rank_], own.data(), own.size());
  return {wide_payload_, {DataType::kInt64}};
}

bool Executor::finish_from_payload(Operation& operation, std::string_view result) {
  if (has_free_rows(operation.description.kind)) {
    known_rows_.resize(result.size() / sizeof(std::int64_t));
    std::memcpy(known_rows_.data(), result.data(), result.size());
    return false;
  }
  const Piece piece{&operation, 0};
  const Reduction reduction = reduction_of(piece);
  if (may_have_overflowed(*backend_, result, reduction)) return false;
  recorder_.record_transfer({&piece, 1}, [&] {
    const Buffers& buffers = piece.buffers();
    if (accumulator_for(reduction) == Accumulator::kNone) {
      std::memcpy(buffers.output, result.data(), result.size());
    } else {
      narrow_integers(bytes_of(result), buffers.output, buffers.bytes / size_of(reduction.type),
                      reduction);
    }
  });
  return true;
}

// ---- The other collectives ----

void Executor::broadcast(const Batch& batch, int root) {
  for (const Piece& piece : batch) {
    input_.add(piece.buffers().input, piece.buffers().bytes);
    output_.add(piece.buffers().output, piece.buffers().bytes);
  }
  transport_->broadcast(input_, output_, members_->index_of(root).value());
}

void Executor::reducescatter(const Batch& batch) {
  Partition parts;
  for (int rank = 0; rank < size_; ++rank) {
    for (const Piece& piece : batch) {
      const Buffers& buffers = piece.buffers();
      const Range rows = share_of_rows(piece.tensor().shape.front(), rank, size_);
      const std::size_t bytes = rows.size * buffers.row_bytes;
      input_.add(buffers.input + rows.offset * buffers.row_bytes, bytes);
      if (rank == rank_) output_.add(buffers.output, bytes);
    }
    parts.add(input_.size() - parts.total());
  }
  if (batch.size() == 1) input_ = {batch.front().buffers().input, parts.total()};
  const Reduction reduction = reduction_of(batch.front());
  if (transport_ != backend_) return transport_->reducescatter(input_, parts, output_, reduction);
  hvd::reducescatter(*backend_, rank_, input_, parts, output_, reduction);
}

Range share_of_rows(std::size_t rows, int rank, int size) {
  const std::size_t each = rows / size;
  const std::size_t extra = rows % size;
  const auto index = static_cast<std::size_t>(rank);
  return {index * each + std::min(index, extra), each + (index < extra ? 1 : 0)};
}

void refuse_if_without_rows(Operation& operation) {
  const Description& description = operation.description;
  const auto is_scalar = [](const TensorType& tensor) { return tensor.shape.empty(); };
  if (has_free_rows(description.kind) &&
      std::any_of(description.tensors.begin(), description.tensors.end(), is_scalar)) {
    operation.error.emplace(
        ErrorKind::kMismatch,
        fmt::format("{} of {} got a rank-zero tensor, which has no rows; give it the shape [1]",
                    name_of(description.kind), operation.label()));
  }
}

// Row counts are no part of the announcements, so that changing counts do not defeat their cache.
void Executor::allgather(const Batch& batch, std::size_t max_bytes) {
  RowCounts all_rows = std::exchange(known_rows_, {});
  if (all_rows.empty()) {
    RowCounts own_rows;
    for (const Piece& piece : batch) own_rows.push_back(piece.tensor().shape.front());
    all_rows.resize(batch.size() * size_);
    backend_->allgather(as_input(own_rows), as_output(all_rows),
                        counts_per_rank(batch.size(), size_));
  }

  std::vector<Partition> parts_of_piece;
  for (std::size_t index = 0; index < batch.size(); ++index) {
    RowCounts rows(size_);
    for (int rank = 0; rank < size_; ++rank) rows[rank] = all_rows[rank * batch.size() + index];
    allocate_output(batch[index], rows);
    parts_of_piece.push_back(in_bytes(rows, batch[index].buffers().row_bytes));
  }
  for (std::size_t first = 0, count = 1; first < batch.size(); first += std::exchange(count, 1)) {
    for (std::size_t bytes = parts_of_piece[first].total(); first + count < batch.size(); ++count) {
      bytes += parts_of_piece[first + count].total();
      if (bytes > max_bytes) break;
    }
    allgather_fused(std::span(batch).subspan(first, count),
                    std::span(parts_of_piece).subspan(first, count));
  }
}

void Executor::allgather_fused(std::span<const Piece> pieces,
                               std::span<const Partition> parts_of_piece) {
  input_.clear();
  output_.clear();
  for (const Piece& piece : pieces) input_.add(piece.buffers().input, piece.buffers().bytes);
  Partition parts;
  for (int rank = 0; rank < size_; ++rank) {
    for (std::size_t index = 0; index < pieces.size(); ++index) {
      const Range part = parts_of_piece[index].part(rank);
      output_.add(pieces[index].buffers().output + part.offset, part.size);
    }
    parts.add(output_.size() - parts.total());
  }
  // A single span, so that a GPU need not copy it.
  if (pieces.size() == 1) output_ = {pieces.front().buffers().output, parts.total()};
  transport_->allgather(input_, output_, parts);
}

void Executor::alltoall(const Piece& piece) {
  const Operation& operation = *piece.operation;
  RowCounts received_rows(size_);
  if (const RowCounts all_rows = std::exchange(known_rows_, {}); !all_rows.empty()) {
    for (int rank = 0; rank < size_; ++rank) received_rows[rank] = all_rows[rank * size_ + rank_];
  } else {
    const Partition one_each = counts_per_rank(1, size_);
    backend_->alltoall(as_input(operation.send_rows), one_each, as_output(received_rows), one_each);
  }
  allocate_output(piece, received_rows);

  const Buffers& buffers = piece.buffers();
  const Partition sent = in_bytes(operation.send_rows, buffers.row_bytes);
  const Partition received = in_bytes(received_rows, buffers.row_bytes);
  transport_->alltoall({buffers.input, sent.total()}, sent, {buffers.output, received.total()},
                       received);
  if (operation.received_rows != nullptr) {
    std::copy(received_rows.begin(), received_rows.end(), operation.received_rows);
  }
}

}  // namespace hvd
