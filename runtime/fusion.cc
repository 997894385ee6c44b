#include "runtime/fusion.h"

#include <algorithm>
#include <functional>
#include <map>
#include <tuple>
#include <utility>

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

}  // namespace

std::vector<Batch> fuse(std::span<Operation* const> operations, std::size_t threshold,
                        std::size_t alone_from) {
  struct OpenBatch {
    std::size_t index;
    std::size_t room;
  };
  std::vector<Batch> batches;
  std::map<Family, OpenBatch> open;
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
      auto [entry, is_new] = open.try_emplace(family_of(piece));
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

}  // namespace hvd
