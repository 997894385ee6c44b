#include "runtime/gpu/staging.h"

#include <map>
#include <utility>
#include <vector>

#include "common/scope_exit.h"

namespace hvd {
namespace {

struct Upload {
  std::byte* to;
  const std::byte* from;
  std::size_t bytes;
};

}  // namespace

void stage_through_host(const Batch& batch, GpuStream& stream, Executor& executor) {
  PinnedArena& pinned = stream.pinned();
  pinned.reset();
  std::vector<Upload> uploads;
  const auto host_output = [&](void* on_gpu, std::size_t bytes) {
    std::byte* on_host = pinned.take(bytes);
    uploads.push_back({static_cast<std::byte*>(on_gpu), on_host, bytes});
    return on_host;
  };
  std::map<Operation*, Allocator> gpu_allocators;
  const ScopeExit restore([&] {
    for (auto& [operation, allocate] : gpu_allocators) operation->allocate = std::move(allocate);
  });

  for (const Piece& piece : batch) {
    Operation& operation = *piece.operation;
    if (operation.is_stand_in) continue;  // It is on the host already.
    Buffers& buffers = piece.buffers();
    const Collective kind = operation.description.kind;
    const bool has_own_output = has_free_rows(kind) || kind == Collective::kReducescatter;
    std::byte* input =
        has_own_output ? pinned.take(buffers.bytes) : host_output(buffers.output, buffers.bytes);
    stream.download(input, std::exchange(buffers.input, input), buffers.bytes);
    if (kind == Collective::kReducescatter) {
      buffers.output =
          host_output(buffers.output, executor.own_rows_of(piece).size * buffers.row_bytes);
    } else if (!has_own_output) {
      buffers.output = input;
    } else if (!gpu_allocators.contains(&operation)) {
      const Allocator& on_gpu = gpu_allocators[&operation] = operation.allocate;
      operation.allocate = [&](std::size_t tensor, auto shape, std::size_t bytes) -> void* {
        void* memory = on_gpu(tensor, shape, bytes);
        return memory == nullptr ? nullptr : host_output(memory, bytes);
      };
    }
  }
  stream.drain();
  executor.transfer(batch, executor.backend());
  for (const auto& [to, from, bytes] : uploads) stream.upload(to, from, bytes);
}

}  // namespace hvd
