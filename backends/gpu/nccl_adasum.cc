#include "backends/gpu/nccl_adasum.h"

#include <algorithm>

#include "backends/gpu/kernels/adasum.h"
#include "backends/gpu/nccl_collectives.h"

namespace hvd {
namespace {

using kernels::AdasumArguments;
using Step = AdasumArguments::Step;

// No thread adds more sums than this, and a launch is wide enough to fill a GPU.
constexpr std::uint32_t kFanIn = 256;
constexpr std::uint32_t kMaxLanes = kFanIn * kFanIn;

// The formula is symmetric down to its rounding, so both partners get the same bits.
void combine(Gpu& gpu, AdasumArguments call) {
  const std::uint64_t elements = call.count;
  const auto run = [&](Step step, std::uint64_t count, std::uint64_t lanes) {
    call.step = step;
    call.count = count;
    call.lanes = static_cast<std::uint32_t>(std::min<std::uint64_t>(lanes, kMaxLanes));
    gpu.launch(Gpu::Kernel::kAdasum,
               (call.lanes + kernels::kBlockThreads - 1) / kernels::kBlockThreads, &call);
  };
  const auto lanes_for = [](std::uint64_t count) { return (count + kFanIn - 1) / kFanIn; };
  run(Step::kMultiply, elements, lanes_for(elements));
  while (call.lanes > 1) run(Step::kFold, call.lanes, lanes_for(call.lanes));
  run(Step::kCombine, elements, elements);
}

void add_hosts(Communicator& everybody, std::span<const int> hosts, std::byte* own,
               std::span<const AdasumTensor> tensors, std::size_t bytes, DataType type) {
  Gpu& gpu = everybody.gpu();
  const nccl::Api& api = everybody.api();
  const GpuScratch other = gpu.borrow(bytes);
  const GpuScratch sums = gpu.borrow(kMaxLanes * sizeof(kernels::Products));
  for (int distance = 1; distance <= std::ranges::max(hosts); distance *= 2) {
    const auto partner = static_cast<int>(
        std::ranges::find(hosts, hosts[everybody.rank()] ^ distance) - hosts.begin());
    everybody.launch([&](nccl::Comm comm, cuda::Stream stream) {
      const nccl::Result sent = api.send(own, bytes, nccl::Type::kUint8, partner, comm, stream);
      if (Communicator::is_error(sent)) return sent;
      return api.receive(other.get(), bytes, nccl::Type::kUint8, partner, comm, stream);
    });
    for (std::size_t offset = 0; const AdasumTensor& tensor : tensors) {
      if (tensor.bytes == 0) continue;
      combine(gpu, {.format = format_of(type),
                    .count = tensor.bytes / size_of(type),
                    .a = address_of(own + offset),
                    .b = address_of(other.get() + offset),
                    .sums = address_of(sums.get())});
      offset += tensor.bytes;
    }
  }
}

}  // namespace

// Each host's first member stands for it, so the data crosses the network once for each host.
void nccl_adasum(Communicator& everybody, Communicator* within_host, std::span<const int> hosts,
                 std::span<const AdasumTensor> tensors, const Reduction& reduction) {
  InputSpans input;
  OutputSpans output;
  for (const AdasumTensor& tensor : tensors) {
    input.add(tensor.input, tensor.bytes);
    output.add(tensor.output, tensor.bytes);
  }
  const std::size_t bytes = input.size();
  if (bytes == 0) return;
  const DataType type = reduction.type;
  const Packer packer(everybody.gpu(), /*has_kernels=*/true);
  const GpuScratch flat = everybody.gpu().borrow(bytes);
  const nccl::Api& api = everybody.api();

  packer.pack(input, flat.get(),
              {type, reduction.prescale, within_host == nullptr ? 1 : within_host->size()});
  if (within_host != nullptr) {
    within_host->launch([&](nccl::Comm comm, cuda::Stream stream) {
      return api.reduce(flat.get(), flat.get(), bytes / size_of(type), nccl_type_of(type),
                        nccl::Op::kSum, 0, comm, stream);
    });
  }
  if (within_host == nullptr || within_host->rank() == 0) {
    add_hosts(everybody, hosts, flat.get(), tensors, bytes, type);
  }
  if (within_host != nullptr) {
    within_host->launch([&](nccl::Comm comm, cuda::Stream stream) {
      return api.broadcast(flat.get(), flat.get(), bytes, nccl::Type::kUint8, 0, comm, stream);
    });
  }
  packer.unpack(flat.get(), output, {type, reduction.postscale});
}

}  // namespace hvd
