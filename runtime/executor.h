// Turns agreed operations into calls of a backend.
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

// Of `rows` rows, the ones that reducescatter leaves with `rank`.
Range share_of_rows(std::size_t rows, int rank, int size);

// Gives an error to an operation that no rank can run. Horovod reports these on completion and not
// on submission, and scripts catch them accordingly.
void refuse_if_without_rows(Operation& operation);

std::vector<AdasumTensor> adasum_tensors_of(const Batch& batch);

class Executor {
 public:
  // The first two must outlive it.
  Executor(Backend& backend, const Membership& members, std::size_t fusion_threshold,
           Recorder recorder);

  // Every rank passes the same operations, whose tensors are on the host. Anything thrown leaves
  // the ranks out of step, and so ends the job.
  void run(std::span<Operation* const> operations);
  // One batch. The tensors go through `carrier`, and only their numbers of rows through the
  // backend. With another carrier than that, it must be neither an Adasum nor scale beforehand.
  // Allgathers, whose sizes show only now, are fused up to `max_gathered_bytes` of results.
  void transfer(const Batch& batch, Collectives& carrier,
                std::size_t max_gathered_bytes = SIZE_MAX);

  Backend& backend() const { return *backend_; }
  Reduction reduction_of(const Piece& piece) const;
  // Of a reducescatter.
  Range own_rows_of(const Piece& piece) const {
    return share_of_rows(piece.tensor().shape.front(), rank_, size_);
  }
  // Whether it scales its inputs on the host, before the transfer.
  bool scales_beforehand(const Piece& piece) const;

  // What an allreduce of one tensor takes along with its round, if that fits. Valid until the next.
  Cargo cargo_for(Operation& operation, std::size_t max_bytes);
  // Finishes such an allreduce, whose result came along with the round.
  void run_from_cargo(Operation& operation, std::string_view result);

 private:
  void allreduce(const Batch& batch);
  void allreduce_in_windows(const Batch& batch, const Reduction& reduction, bool reads_outputs);
  void reducescatter(const Batch& batch);
  void allgather(const Batch& batch, std::size_t max_bytes);
  void allgather_fused(std::span<const Piece> pieces, std::span<const Partition> parts_of_piece);
  void alltoall(const Piece& piece);

  Backend* backend_;
  Collectives* carrier_ = nullptr;  // During a transfer.
  const Membership* members_;
  Recorder recorder_;
  int rank_;  // Within the set.
  int size_;
  std::size_t fusion_threshold_;
  // Kept for their capacity.
  InputSpans input_;
  OutputSpans output_;
  std::string wide_cargo_;
};

}  // namespace hvd
