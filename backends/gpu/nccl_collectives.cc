#include "backends/gpu/nccl_collectives.h"

#include <algorithm>
#include <array>
#include <bit>
#include <utility>

#include "backends/gpu/kernels/adasum.h"
#include "backends/reduce/integers.h"

namespace hvd {
namespace {

using kernels::Encoding;
using nccl::Type;
using enum NcclCall::Kind;

// Up to this size, latency matters more than bandwidth, so 16-bit floats are summed in float32.
constexpr std::size_t kMaxWidenedBytes = std::size_t{1} << 20;

nccl::Op op_of(const Reduction& reduction) {
  using enum ReduceOp;
  const ReduceOp op = reduction.op;
  // For booleans, a sum means "any", which is the maximum. A product or a truncated mean is "all",
  // the minimum.
  if (reduction.type == DataType::kBool)
    return op == kSum || op == kMax ? nccl::Op::kMax : nccl::Op::kMin;
  if (op == kMin || op == kMax) return op == kMin ? nccl::Op::kMin : nccl::Op::kMax;
  return op == kProduct ? nccl::Op::kProduct : nccl::Op::kSum;
}

Encoding encoding_for(const Reduction& reduction, std::size_t bytes) {
  if (!is_real_float(reduction.type)) return Encoding::kPlain;
  if (reduction.op == ReduceOp::kMin) return Encoding::kKeyForMin;
  if (reduction.op == ReduceOp::kMax) return Encoding::kKeyForMax;
  if (size_of(reduction.type) > 2) return Encoding::kPlain;
  if (bytes <= kMaxWidenedBytes || reduction.op == ReduceOp::kProduct) return Encoding::kFloat32;
  return reduction.type == DataType::kFloat16 ? Encoding::kScaledIfFlagged : Encoding::kPlain;
}

// Null unless there is a single tensor that NCCL can use as it is, or after a conversion in place.
template <typename Byte>
Byte* in_place(const Spans<Byte>& tensors, const Conversion& conversion = {}) {
  return conversion.widens() ? nullptr : tensors.contiguous({0, tensors.size()});
}

// The scratch memory that the tensors need: none if NCCL can use their own memory.
std::size_t room_for(const InputSpans& input, const Conversion& conversion = {}) {
  const bool is_ready = conversion.is_copy() && in_place(input) != nullptr;
  return is_ready ? 0 : conversion.flat_bytes(input.size());
}
std::size_t room_for(const OutputSpans& output, const Conversion& conversion = {}) {
  return in_place(output, conversion) != nullptr ? 0 : conversion.flat_bytes(output.size());
}

std::byte* either(std::byte* room, const OutputSpans& output) {
  return room != nullptr ? room : in_place(output);
}

}  // namespace

// A reduction in NCCL's terms, and the conversions before and after it.
struct NcclCollectives::Recipe {
  Conversion before;
  Conversion after;
  Type type = Type::kUint8;
  nccl::Op op = nccl::Op::kSum;
  std::size_t flag_count = 0;

  std::size_t count(std::size_t bytes) const {
    if (before.accumulator == Accumulator::kQuotientAndRemainder) return bytes / 8 * 2;
    return bytes / size_of(before.type) * (is_complex(before.type) ? 2 : 1);
  }
};

Type nccl_type_of(DataType type) {
  using enum Type;
  constexpr std::array<Type, kDataTypeCount> kTypes{
      kUint8,  kInt8,    kUint8,    kInt32,   kInt32,   kInt32,   kUint32, kInt64,
      kUint64, kFloat16, kBfloat16, kFloat32, kFloat64, kFloat32, kFloat64};
  return kTypes.at(static_cast<std::size_t>(type));
}

NcclCollectives::NcclCollectives(Communicator& communicator, GpuStream& stream, bool has_kernels)
    : communicator_(&communicator),
      stream_(&stream),
      has_kernels_(has_kernels),
      packer_(stream, has_kernels) {}

bool NcclCollectives::can_run(const Reduction& reduction, bool has_kernels) {
  const DataType type = reduction.type;
  if (is_complex(type) && reduction.op == ReduceOp::kProduct) return false;
  if (has_kernels || type == DataType::kBool) return true;
  // NCCL's own average of integers overflows.
  const bool divides_integers = reduction.divisor != 1 && is_integer(type);
  return Conversion{type, reduction.prescale, 1, encoding_for(reduction, SIZE_MAX)}.is_copy() &&
         reduction.postscale == 1 && !divides_integers && reduction.op != ReduceOp::kAdasum;
}

NcclCollectives::Recipe NcclCollectives::recipe_for(const Reduction& reduction,
                                                    std::size_t bytes) const {
  const DataType type = reduction.type;
  Recipe recipe{{type}, {type}, nccl_type_of(type), op_of(reduction)};
  if (type == DataType::kBool) return recipe;
  if (!has_kernels_) {
    if (reduction.divisor != 1) recipe.op = nccl::Op::kAverage;
    return recipe;
  }
  const Encoding encoding = encoding_for(reduction, bytes);
  recipe.before = {type, reduction.prescale, 1, encoding};
  recipe.after = {type, reduction.postscale, reduction.divisor, encoding};
  if (const Accumulator wide = accumulator_for(reduction); wide != Accumulator::kNone) {
    recipe.before.accumulator = recipe.after.accumulator = wide;
    recipe.before.divisor = reduction.divisor;
    recipe.type = nccl_type_of(sum_of(wide).type);
  } else if (encoding == Encoding::kFloat32) {
    recipe.type = Type::kFloat32;
  } else if (encoding == Encoding::kKeyForMin || encoding == Encoding::kKeyForMax) {
    recipe.type = type == DataType::kFloat64 ? Type::kInt64 : Type::kInt32;
  } else if (encoding == Encoding::kScaledIfFlagged) {
    // A sum can be scaled afterwards instead, in float32, which loses no precision.
    recipe.after.factor *= std::exchange(recipe.before.factor, 1);
    // Use twice the number of members, since every step of the sum may round up.
    recipe.before.headroom = recipe.after.headroom =
        static_cast<float>(std::bit_ceil(2U * communicator_->size()));
    recipe.flag_count = count_passes(recipe.count(bytes), kernels::PackArguments::kElementsPerFlag);
  }
  return recipe;
}

// A run of elements is scaled on all members if it is too large on any.
void NcclCollectives::agree_on_flags(const InputSpans& input, std::byte* flags, Recipe& recipe) {
  if (flags == nullptr) return;
  recipe.before.flags = recipe.after.flags = flags;
  Conversion search = recipe.before;
  search.encoding = Encoding::kFlags;
  stream_->zero(flags, recipe.flag_count);
  packer_.pack(input, nullptr, search);
  launch({{kAllreduce, flags, flags, recipe.flag_count, Type::kUint8, nccl::Op::kMax}});
}

void NcclCollectives::allreduce(const InputSpans& input, const OutputSpans& output,
                                const Reduction& reduction) {
  if (input.size() == 0) return;
  Recipe recipe = recipe_for(reduction, input.size());
  const auto [room, flags] = stream_->scratch(room_for(output, recipe.after), recipe.flag_count);
  agree_on_flags(input, flags, recipe);
  std::byte* result = either(room, output);
  const std::byte* source = flatten(input, result, recipe.before);
  launch({{kAllreduce, source, result, recipe.count(input.size()), recipe.type, recipe.op}});
  packer_.unpack(result, output, recipe.after);
}

void NcclCollectives::reducescatter(const InputSpans& input, const Partition& parts,
                                    const OutputSpans& output, const Reduction& reduction) {
  if (input.size() == 0) return;
  Recipe recipe = recipe_for(reduction, input.size());
  const auto [input_room, output_room, flags] = stream_->scratch(
      room_for(input, recipe.before), room_for(output, recipe.after), recipe.flag_count);
  agree_on_flags(input, flags, recipe);
  const std::byte* source = flatten(input, input_room, recipe.before);
  std::byte* result = either(output_room, output);
  if (is_even(parts)) {
    launch({{kReducescatter, source, result, recipe.count(output.size()), recipe.type, recipe.op}});
  } else {
    std::vector<NcclCall> calls;
    for (int root = 0; root < communicator_->size(); ++root) {
      const Range part = parts.part(root);
      calls.push_back({kReduce, source + recipe.before.flat_bytes(part.offset),
                       root == communicator_->rank() ? result : nullptr, recipe.count(part.size),
                       recipe.type, recipe.op, root});
    }
    launch(std::move(calls));
  }
  recipe.after.first_element = recipe.count(parts.part(communicator_->rank()).offset);
  packer_.unpack(result, output, recipe.after);
}

void NcclCollectives::allgather(const InputSpans& input, const OutputSpans& output,
                                const Partition& parts) {
  if (output.size() == 0) return;
  std::byte* result = either(stream_->scratch(room_for(output))[0], output);
  const std::byte* source = flatten(input, result + parts.part(communicator_->rank()).offset);
  if (is_even(parts)) {
    launch({{kAllgather, source, result, input.size()}});
  } else {
    std::vector<NcclCall> calls;
    for (int root = 0; root < communicator_->size(); ++root) {
      std::byte* place = result + parts.part(root).offset;
      calls.push_back({.kind = kBroadcast,
                       .input = root == communicator_->rank() ? source : place,
                       .output = place,
                       .count = parts.part(root).size,
                       .peer = root});
    }
    launch(std::move(calls));
  }
  packer_.unpack(result, output);
}

void NcclCollectives::broadcast(const InputSpans& input, const OutputSpans& output, int root) {
  if (output.size() == 0) return;
  std::byte* result = either(stream_->scratch(room_for(output))[0], output);
  const std::byte* source = root == communicator_->rank() ? flatten(input, result) : result;
  launch({{.kind = kBroadcast,
           .input = source,
           .output = result,
           .count = output.size(),
           .peer = root}});
  packer_.unpack(result, output);
}

void NcclCollectives::alltoall(const InputSpans& input, const Partition& sent,
                               const OutputSpans& output, const Partition& received) {
  const auto [input_room, output_room] = stream_->scratch(room_for(input), room_for(output));
  const std::byte* source = flatten(input, input_room);
  std::byte* result = either(output_room, output);
  std::vector<NcclCall> calls;
  for (int peer = 0; peer < communicator_->size(); ++peer) {
    const Range out = sent.part(peer);
    const Range in = received.part(peer);
    calls.push_back({.kind = kSend, .input = source + out.offset, .count = out.size, .peer = peer});
    calls.push_back(
        {.kind = kReceive, .output = result + in.offset, .count = in.size, .peer = peer});
  }
  launch(std::move(calls));
  packer_.unpack(result, output);
}

const std::byte* NcclCollectives::flatten(const InputSpans& input, std::byte* room,
                                          const Conversion& conversion) const {
  if (conversion.is_copy() && in_place(input) != nullptr) return in_place(input);
  packer_.pack(input, room, conversion);
  return room;
}

bool NcclCollectives::is_even(const Partition& parts) const {
  return parts.largest() * communicator_->size() == parts.total();
}

void NcclCollectives::launch(std::vector<NcclCall> calls) {
  std::erase_if(calls, [](const NcclCall& call) { return call.count == 0; });
  communicator_->launch(std::move(calls), stream_->handle());
}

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
