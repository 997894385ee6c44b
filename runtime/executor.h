// Turns agreed operations into calls of a backend.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "backends/backend.h"
#include "runtime/fusion.h"
#include "runtime/membership.h"
#include "runtime/timeline/recorder.h"

namespace hvd {

// Of `rows` rows, the ones that reducescatter leaves with `rank`.
Range share_of_rows(std::size_t rows, int rank, int size);

class Executor {
 public:
  // The first two must outlive it.
  Executor(Backend& backend, const Membership& members, std::size_t fusion_threshold,
           Recorder recorder);

  // Every rank passes the same operations. One that no rank can run gets its error set. Anything
  // thrown leaves the ranks out of step, and so ends the job.
  void run(std::span<Operation* const> operations);

  // Finishes an allreduce of one tensor whose inputs came along with the round.
  void run_from_cargo(Operation& operation, std::span<const std::string_view> inputs);

 private:
  void transfer(const Batch& batch);
  void allreduce(const Batch& batch);
  void reducescatter(const Batch& batch);
  void allgather(const Batch& batch);
  void alltoall(const Piece& piece);
  Reduction reduction_of(const Piece& piece) const;

  Backend* backend_;
  const Membership* members_;
  Recorder recorder_;
  int rank_;  // Within the set.
  int size_;
  std::size_t fusion_threshold_;
  // Kept for their capacity.
  InputSpans input_;
  OutputSpans output_;
  std::vector<const std::byte*> sources_;
};

}  // namespace hvd
