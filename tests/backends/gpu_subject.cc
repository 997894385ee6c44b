// Lets the conformance suite drive NCCL's collectives, by copying each call to a simulated GPU.
#include <fmt/core.h>

#include <map>

#include "backends/gpu/communicator.h"
#include "backends/gpu/gpus.h"
#include "backends/gpu/nccl_collectives.h"
#include "backends/tcp/tcp_backend.h"
#include "gpu/double/control.h"
#include "subjects.h"

namespace hvd::testing {
namespace {

// Each piece of a call gets an allocation of its own, so the double notices any overrun.
class Mirror {
 public:
  Mirror(GpuStream& stream, const InputSpans& host_input, const OutputSpans& host_output)
      : stream_(&stream) {
    host_input.for_each({0, host_input.size()}, [&](const std::byte* data, Range part) {
      input.add(copy_of(data, part.size), part.size);
    });
    host_output.for_each({0, host_output.size()}, [&](const std::byte* data, Range part) {
      output.add(copy_of(data, part.size), part.size);
    });
  }

  // Copies the inputs back too, since the suite checks that they are unchanged.
  void bring_back() {
    for (const auto& [host, piece] : pieces_) {
      simgpu_read(const_cast<std::byte*>(host), piece.first, piece.second, stream_->handle());
      simgpu_free(piece.first);
    }
  }

  InputSpans input;
  OutputSpans output;

 private:
  std::byte* copy_of(const std::byte* host, std::size_t bytes) {
    auto& [memory, size] = pieces_[host];
    if (memory != nullptr) return memory;
    memory = static_cast<std::byte*>(
        simgpu_allocate(stream_->gpu().index(), size = bytes, stream_->handle()));
    simgpu_write(memory, host, bytes, stream_->handle());
    return memory;
  }

  GpuStream* stream_;
  std::map<const std::byte*, std::pair<std::byte*, std::size_t>> pieces_;
};

class SimulatedGpuBackend final : public Backend {
 public:
  SimulatedGpuBackend(const Group& group, int device)
      : control_(group, concatenate, nullptr),
        gpus_(Environment({{"HOROVOD_FORCE_CUDA", SIMULATED_GPU_PATH},
                           {"HOROVOD_FORCE_NCCL", SIMULATED_GPU_PATH}})),
        gpu_(&gpus_.open(device)),
        stream_(gpu_->take_stream()),
        communicators_([](const std::string& /*cause*/) {}, {}) {
    const nccl::Api& api = gpus_.nccl().api.value();
    nccl::UniqueId id = group.rank == 0 ? Communicator::make_id(api, *gpu_) : nccl::UniqueId();
    const auto bytes = std::as_writable_bytes(std::span(id.bytes));
    control_.broadcast({bytes.data(), bytes.size()}, {bytes.data(), bytes.size()}, 0);
    communicator_ = communicators_.connect(0, api, *gpu_, id, group.rank, group.size());
    nccl_.emplace(*communicator_, *stream_, gpu_->load_kernels().empty());
  }

  Traits traits() const override { return {.name = "NCCL"}; }
  Rounds& rounds() override { return control_.rounds(); }
  void abort(const Error& cause) override {
    control_.abort(cause);
    communicators_.abort(cause);
  }

  void allreduce(const InputSpans& input, const OutputSpans& output,
                 const Reduction& reduction) override {
    mirrored(input, output, [&](Mirror& it) { nccl_->allreduce(it.input, it.output, reduction); });
  }
  void reducescatter(const InputSpans& input, const Partition& parts, const OutputSpans& output,
                     const Reduction& reduction) override {
    mirrored(input, output,
             [&](Mirror& it) { nccl_->reducescatter(it.input, parts, it.output, reduction); });
  }
  void allgather(const InputSpans& input, const OutputSpans& output,
                 const Partition& parts) override {
    mirrored(input, output, [&](Mirror& it) { nccl_->allgather(it.input, it.output, parts); });
  }
  void broadcast(const InputSpans& input, const OutputSpans& output, int root) override {
    mirrored(input, output, [&](Mirror& it) { nccl_->broadcast(it.input, it.output, root); });
  }
  void alltoall(const InputSpans& input, const Partition& sent, const OutputSpans& output,
                const Partition& received) override {
    mirrored(input, output,
             [&](Mirror& it) { nccl_->alltoall(it.input, sent, it.output, received); });
  }

 private:
  void mirrored(const InputSpans& input, const OutputSpans& output,
                const std::function<void(Mirror&)>& call) {
    Mirror mirror(*stream_, input, output);
    call(mirror);
    mirror.bring_back();
  }

  TcpBackend control_;
  Gpus gpus_;
  Gpu* gpu_;
  std::shared_ptr<GpuStream> stream_;
  Communicators communicators_;
  std::shared_ptr<Communicator> communicator_;
  std::optional<NcclCollectives> nccl_;
};

}  // namespace

std::vector<Subject> with_gpus(std::vector<Subject> subjects) {
  for (const int size : {1, 2, 3}) {
    subjects.push_back({fmt::format("NCCL on simulated GPUs, {} ranks", size), size, 256, [] {
                          return [](const Group& group) {
                            return std::make_unique<SimulatedGpuBackend>(group, group.rank);
                          };
                        }});
  }
  return subjects;
}

}  // namespace hvd::testing
