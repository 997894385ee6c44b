// Fuses agreed operations into batches, and runs each batch on a backend.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "backends/adasum.h"
#include "backends/backend.h"
#include "runtime/fusion.h"
#include "runtime/membership.h"
#include "runtime/timeline/recorder.h"

namespace hvd {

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
  void transfer(const Batch& batch, Collectives& carrier,
                std::size_t max_gathered_bytes = SIZE_MAX);

  Backend& backend() const { return *backend_; }
  Reduction reduction_of(const Piece& piece) const;
  // The rows that this rank gets in a reducescatter.
  Range own_rows_of(const Piece& piece) const {
    return share_of_rows(piece.tensor().shape.front(), rank_, size_);
  }
  // Whether the piece's input is scaled on the host, before the transfer.
  bool scales_beforehand(const Piece& piece) const;

  // The input of a one-tensor allreduce as an inline payload, or nothing if it is too large. Valid
  // until the next call.
  Cargo cargo_for(Operation& operation, std::size_t max_bytes);
  // Finishes an allreduce whose inline payload was reduced during the round.
  void run_from_cargo(Operation& operation, std::string_view result);

 private:
  void allreduce(const Batch& batch);
  void allreduce_in_windows(const Batch& batch, const Reduction& reduction, bool reads_outputs);
  void reducescatter(const Batch& batch);
  void allgather(const Batch& batch, std::size_t max_bytes);
  void allgather_fused(std::span<const Piece> pieces, std::span<const Partition> parts_of_piece);
  void alltoall(const Piece& piece);

  Backend* backend_;
  Collectives* carrier_ = nullptr;  // Set during a transfer.
  const Membership* members_;
  Recorder recorder_;
  int rank_;  // Our index in the process set.
  int size_;
  std::size_t fusion_threshold_;
  // These are members only so that their memory is reused.
  InputSpans input_;
  OutputSpans output_;
  std::string wide_cargo_;
};

}  // namespace hvd
