#include "backends/gpu/nccl_collectives.h"

#include <array>

namespace hvd {
namespace {

using nccl::Comm;
using nccl::Result;
using nccl::Type;

constexpr Type kBytes = Type::kUint8;

// A reduction in NCCL's terms, and what is left to do before and after.
struct Recipe {
  Conversion before;
  Conversion after;
  Type type = Type::kUint8;
  nccl::Op op = nccl::Op::kSum;

  std::size_t count(std::size_t bytes) const {
    return bytes / size_of(before.type) * (is_complex(before.type) ? 2 : 1);
  }
};

nccl::Op op_of(const Reduction& reduction) {
  using enum ReduceOp;
  const ReduceOp op = reduction.op;
  // On zeros and ones, "any" is the maximum. A product or a truncated mean is "all", the minimum.
  if (reduction.type == DataType::kBool)
    return op == kSum || op == kMax ? nccl::Op::kMax : nccl::Op::kMin;
  if (op == kMin || op == kMax) return op == kMin ? nccl::Op::kMin : nccl::Op::kMax;
  return op == kProduct ? nccl::Op::kProduct : nccl::Op::kSum;
}

Recipe recipe_for(const Reduction& reduction, bool has_kernels) {
  const DataType type = reduction.type;
  Recipe recipe{{type}, {type}, nccl_type_of(type), op_of(reduction)};
  if (type == DataType::kBool) return recipe;
  if (has_kernels) {
    recipe.before.factor = reduction.prescale;
    recipe.after = {type, reduction.postscale, reduction.divisor};
  } else if (reduction.divisor != 1) {
    recipe.op = nccl::Op::kAverage;
  }
  return recipe;
}

}  // namespace

Type nccl_type_of(DataType type) {
  using enum Type;
  constexpr std::array<Type, kDataTypeCount> kTypes{
      kUint8,  kInt8,    kUint8,    kInt32,   kInt32,   kInt32,   kUint32, kInt64,
      kUint64, kFloat16, kBfloat16, kFloat32, kFloat64, kFloat32, kFloat64};
  return kTypes.at(static_cast<std::size_t>(type));
}

NcclCollectives::NcclCollectives(Communicator& communicator, bool has_kernels)
    : communicator_(&communicator),
      api_(&communicator.api()),
      has_kernels_(has_kernels),
      packer_(communicator.gpu(), has_kernels) {}

bool NcclCollectives::can_run(const Reduction& reduction, bool has_kernels) {
  const DataType type = reduction.type;
  if (is_complex(type) && reduction.op == ReduceOp::kProduct) return false;
  if (has_kernels || type == DataType::kBool) return true;
  // NCCL's own average of integers rounds otherwise than ours.
  const bool divides_integers = reduction.divisor != 1 && type < DataType::kFloat16;
  return Conversion{type, reduction.prescale}.is_copy() && reduction.postscale == 1 &&
         !divides_integers && reduction.op != ReduceOp::kAdasum;
}

void NcclCollectives::allreduce(const InputSpans& input, const OutputSpans& output,
                                const Reduction& reduction) {
  if (input.size() == 0) return;
  const Recipe recipe = recipe_for(reduction, has_kernels_);
  const Flat<std::byte> result = room_for(output, recipe.after);
  const std::byte* source = recipe.before.is_copy() ? input.contiguous({0, input.size()}) : nullptr;
  if (source == nullptr) {
    packer_.pack(input, result.data, recipe.before);
    source = result.data;
  }
  communicator_->launch([&](Comm comm, cuda::Stream stream) {
    return api_->allreduce(source, result.data, recipe.count(input.size()), recipe.type, recipe.op,
                           comm, stream);
  });
  packer_.unpack(result.data, output, recipe.after);
}

void NcclCollectives::reducescatter(const InputSpans& input, const Partition& parts,
                                    const OutputSpans& output, const Reduction& reduction) {
  if (input.size() == 0) return;
  const Recipe recipe = recipe_for(reduction, has_kernels_);
  const Flat<const std::byte> source = flatten(input, recipe.before);
  const Flat<std::byte> result = room_for(output, recipe.after);
  if (is_even(parts)) {
    communicator_->launch([&](Comm comm, cuda::Stream stream) {
      return api_->reducescatter(source.data, result.data, recipe.count(output.size()), recipe.type,
                                 recipe.op, comm, stream);
    });
  } else {
    launch_for_each([&](int root, Comm comm, cuda::Stream stream) {
      const Range part = parts.part(root);
      if (part.size == 0) return Result::kSuccess;
      return api_->reduce(source.data + recipe.before.flat_bytes(part.offset),
                          root == communicator_->rank() ? result.data : nullptr,
                          recipe.count(part.size), recipe.type, recipe.op, root, comm, stream);
    });
  }
  packer_.unpack(result.data, output, recipe.after);
}

void NcclCollectives::allgather(const InputSpans& input, const OutputSpans& output,
                                const Partition& parts) {
  if (output.size() == 0) return;
  const Flat<std::byte> result = room_for(output);
  std::byte* own = result.data + parts.part(communicator_->rank()).offset;
  const std::byte* source = input.contiguous({0, input.size()});
  if (source == nullptr) {
    packer_.pack(input, own);
    source = own;
  }
  if (is_even(parts)) {
    communicator_->launch([&](Comm comm, cuda::Stream stream) {
      return api_->allgather(source, result.data, input.size(), kBytes, comm, stream);
    });
  } else {
    launch_for_each([&](int root, Comm comm, cuda::Stream stream) {
      const Range part = parts.part(root);
      if (part.size == 0) return Result::kSuccess;
      std::byte* place = result.data + part.offset;
      return api_->broadcast(root == communicator_->rank() ? source : place, place, part.size,
                             kBytes, root, comm, stream);
    });
  }
  packer_.unpack(result.data, output);
}

void NcclCollectives::broadcast(const InputSpans& input, const OutputSpans& output, int root) {
  if (output.size() == 0) return;
  const Flat<std::byte> result = room_for(output);
  const bool is_root = root == communicator_->rank();
  const std::byte* source = is_root ? input.contiguous({0, input.size()}) : result.data;
  if (source == nullptr) {
    packer_.pack(input, result.data);
    source = result.data;
  }
  communicator_->launch([&](Comm comm, cuda::Stream stream) {
    return api_->broadcast(source, result.data, output.size(), kBytes, root, comm, stream);
  });
  packer_.unpack(result.data, output);
}

void NcclCollectives::alltoall(const InputSpans& input, const Partition& sent,
                               const OutputSpans& output, const Partition& received) {
  const Flat<const std::byte> source = flatten(input);
  const Flat<std::byte> result = room_for(output);
  launch_for_each([&](int peer, Comm comm, cuda::Stream stream) {
    const Range out = sent.part(peer);
    const Range in = received.part(peer);
    Result outcome = Result::kSuccess;
    if (out.size > 0)
      outcome = api_->send(source.data + out.offset, out.size, kBytes, peer, comm, stream);
    if (in.size == 0 || Communicator::is_error(outcome)) return outcome;
    return api_->receive(result.data + in.offset, in.size, kBytes, peer, comm, stream);
  });
  packer_.unpack(result.data, output);
}

NcclCollectives::Flat<const std::byte> NcclCollectives::flatten(
    const InputSpans& input, const Conversion& conversion) const {
  const std::byte* own = conversion.is_copy() ? input.contiguous({0, input.size()}) : nullptr;
  if (own != nullptr) return {own};
  GpuScratch scratch = communicator_->gpu().borrow(conversion.flat_bytes(input.size()));
  packer_.pack(input, scratch.get(), conversion);
  return {scratch.get(), std::move(scratch)};
}

NcclCollectives::Flat<std::byte> NcclCollectives::room_for(const OutputSpans& output,
                                                           const Conversion& conversion) const {
  std::byte* own = conversion.widens() ? nullptr : output.contiguous({0, output.size()});
  if (own != nullptr) return {own};
  GpuScratch scratch = communicator_->gpu().borrow(conversion.flat_bytes(output.size()));
  return {scratch.get(), std::move(scratch)};
}

bool NcclCollectives::is_even(const Partition& parts) const {
  return parts.largest() * communicator_->size() == parts.total();
}

void NcclCollectives::launch_for_each(const std::function<Result(int, Comm, cuda::Stream)>& call) {
  communicator_->launch([&](Comm comm, cuda::Stream stream) {
    for (int member = 0; member < communicator_->size(); ++member) {
      if (const Result result = call(member, comm, stream); Communicator::is_error(result))
        return result;
    }
    return Result::kSuccess;
  });
}

}  // namespace hvd
