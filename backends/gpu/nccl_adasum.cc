#include "backends/gpu/nccl_adasum.h"

#include <algorithm>

#include "backends/gpu/kernels/adasum.h"
#include "backends/gpu/nccl_collectives.h"

namespace hvd {
namespace {

using kernels::AdasumArguments;
using Step = AdasumArguments::Step;
using enum NcclCall::Kind;

// The most partial sums that one thread adds. A launch is still wide enough to fill a GPU.
constexpr std::uint32_t kFanIn = 256;
constexpr std::uint32_t kMaxLanes = kFanIn * kFanIn;
constexpr std::size_t kSumsBytes = kMaxLanes * sizeof(kernels::Products);

// The formula is symmetric down to its rounding, so both partners get the same bits.
void combine(const GpuStream& stream, AdasumArguments call) {
  const std::uint64_t elements = call.count;
  const auto run = [&](Step step, std::uint64_t count, std::uint64_t lanes) {
    call.step = step;
    call.count = count;
    call.lanes = static_cast<std::uint32_t>(std::min<std::uint64_t>(lanes, kMaxLanes));
    stream.launch(Gpu::Kernel::kAdasum,
                  (call.lanes + kernels::kBlockThreads - 1) / kernels::kBlockThreads, &call);
  };
  const auto lanes_for = [](std::uint64_t count) { return (count + kFanIn - 1) / kFanIn; };
  run(Step::kMultiply, elements, lanes_for(elements));
  while (call.lanes > 1) run(Step::kFold, call.lanes, lanes_for(call.lanes));
  run(Step::kCombine, elements, elements);
}

}  // namespace

// Each host's first member acts for the host, so the data crosses the network once for each host.
void nccl_adasum(Communicator& everybody, Communicator* within_host, GpuStream& stream,
                 std::span<const int> hosts, std::span<const AdasumTensor> tensors,
                 const Reduction& reduction) {
  InputSpans input;
  OutputSpans output;
  for (const AdasumTensor& tensor : tensors) {
    input.add(tensor.input, tensor.bytes);
    output.add(tensor.output, tensor.bytes);
  }
  if (input.size() == 0) return;
  // In float16, the mean could overflow or lose its small elements.
  const bool widens = reduction.type == DataType::kFloat16;
  const DataType type = widens ? DataType::kFloat32 : reduction.type;
  const Conversion after{reduction.type, reduction.postscale, 1,
                         widens ? kernels::Encoding::kFloat32 : kernels::Encoding::kPlain};
  const std::size_t bytes = after.flat_bytes(input.size());
  const bool is_leader = within_host == nullptr || within_host->rank() == 0;
  const int last_host = is_leader ? std::ranges::max(hosts) : 0;
  const auto [own, other, sums] =
      stream.scratch(bytes, last_host > 0 ? bytes : 0, last_host > 0 ? kSumsBytes : 0);

  const Packer packer(stream, /*has_kernels=*/true);
  const int neighbours = within_host == nullptr ? 1 : within_host->size();
  packer.pack(input, own, {reduction.type, reduction.prescale, neighbours, after.encoding});
  if (within_host != nullptr) {
    within_host->launch({{kReduce, own, own, bytes / size_of(type), nccl_type_of(type)}},
                        stream.handle());
  }
  for (int distance = 1; distance <= last_host; distance *= 2) {
    const auto partner = static_cast<int>(
        std::ranges::find(hosts, hosts[everybody.rank()] ^ distance) - hosts.begin());
    everybody.launch({{.kind = kSend, .input = own, .count = bytes, .peer = partner},
                      {.kind = kReceive, .output = other, .count = bytes, .peer = partner}},
                     stream.handle());
    for (std::size_t offset = 0; const AdasumTensor& tensor : tensors) {
      if (tensor.bytes == 0) continue;
      combine(stream, {.format = format_of(type),
                       .count = tensor.bytes / size_of(reduction.type),
                       .a = address_of(own + offset),
                       .b = address_of(other + offset),
                       .sums = address_of(sums)});
      offset += after.flat_bytes(tensor.bytes);
    }
  }
  if (within_host != nullptr) within_host->launch({{kBroadcast, own, own, bytes}}, stream.handle());
  packer.unpack(own, output, after);
}

}  // namespace hvd
