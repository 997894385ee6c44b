// Fuses agreed operations into batches, and runs each batch on a backend.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "backends/algorithms/adasum.h"
#include "backends/interface/backend.h"
#include "runtime/negotiation/operation.h"
#include "runtime/timeline/recorder.h"

namespace hvd {

// The members of one process set.
struct Membership {
  std::vector<int> ranks;  // Their ranks in the job, ascending.
  int own_rank = 0;        // Our rank in the job, which need not be a member.
  int process_set = 0;
  std::vector<int> hosts;  // The host of each member, numbered from 0 in order of appearance.

  int size() const { return static_cast<int>(ranks.size()); }

  std::optional<int> index_of(int rank) const {
    const auto place = std::ranges::lower_bound(ranks, rank);
    if (place == ranks.end() || *place != rank) return std::nullopt;
    return static_cast<int>(place - ranks.begin());
  }
  std::optional<int> own_index() const { return index_of(own_rank); }
};

// Tensor fusion: packs the tensors of agreed operations into as few transfers as possible.

// The result depends only on what the ranks have agreed on, so all get the same batches. A batch
// holds up to `threshold` bytes, and a tensor of that size or of `alone_from` is sent alone. A
// batch cannot start before its last piece is ready, so it takes that piece's place in the order.
// Failed operations are left out.
std::vector<Batch> fuse(std::span<Operation* const> operations, std::size_t threshold,
                        std::size_t alone_from = SIZE_MAX);

// The rows that `rank` gets in a reducescatter of `rows` rows.
Range share_of_rows(std::size_t rows, int rank, int size);

// Sets the error of an allgather or alltoall of a scalar. Horovod reports this on completion and
// not on submission, and scripts catch it there.
void refuse_if_without_rows(Operation& operation);

std::vector<AdasumTensor> adasum_tensors_of(const Batch& batch);

class Executor {
 public:
  // `backend` and `members` must outlive it.
  Executor(Backend& backend, const Membership& members, std::size_t fusion_threshold,
           Recorder recorder);

  // Every rank passes the same operations, whose tensors are on the host. Anything thrown leaves
  // the ranks out of step, and so ends the job.
  void run(std::span<Operation* const> operations);
  // Runs one batch. The tensors go through `transport`, and their row counts through the backend.
  // If those two differ, the batch must not be an Adasum, and scales_beforehand() must be false.
  // The sizes of allgathers are known only now, so they are fused here, up to `max_gathered_bytes`
  // of results.
  void transfer(const Batch& batch, Collectives& transport,
                std::size_t max_gathered_bytes = SIZE_MAX);

  Backend& backend() const { return *backend_; }
  Reduction reduction_of(const Piece& piece) const;
  // The rows that this rank gets in a reducescatter.
  Range own_rows_of(const Piece& piece) const {
    return share_of_rows(piece.tensor().shape.front(), rank_, size_);
  }
  // Whether the piece's input is scaled on the host, before the transfer.
  bool scales_beforehand(const Piece& piece) const;

  // The inline payload of an operation with one tensor on the host: the input of an allreduce, or
  // the row counts of an allgather or an alltoall. Empty for any other, or if it is too large.
  // Valid until the next call.
  InlinePayload payload_for(Operation& operation, std::size_t max_bytes);
  // Whether the operation is finished by the reduced payloads of all ranks. If not, run() it next.
  bool finish_from_payload(Operation& operation, std::string_view result);

 private:
  void allreduce(const Batch& batch);
  void allreduce_in_windows(const Batch& batch, const Reduction& reduction, bool reads_outputs);
  void broadcast(const Batch& batch, int root);
  void reducescatter(const Batch& batch);
  void allgather(const Batch& batch, std::size_t max_bytes);
  void allgather_fused(std::span<const Piece> pieces, std::span<const Partition> parts_of_piece);
  void alltoall(const Piece& piece);
  InlinePayload rows_as_payload(const Operation& operation, std::size_t max_bytes);

  Backend* backend_;
  Collectives* transport_ = nullptr;  // Set during a transfer.
  const Membership* members_;
  Recorder recorder_;
  int rank_;  // Our index in the process set.
  int size_;
  std::size_t fusion_threshold_;
  // The row counts of all ranks, if the round has brought them for the next operation.
  std::vector<std::int64_t> known_rows_;
  // These are members only so that their memory is reused.
  InputSpans input_;
  OutputSpans output_;
  std::string wide_payload_;
};

}  // namespace hvd
