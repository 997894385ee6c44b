#include "runtime/api/arguments.h"

#include <fmt/core.h>
#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <optional>
#include <utility>

#include "common/scope_exit.h"
#include "common/variables.h"
#include "runtime/engine/executor.h"
#include "runtime/gpu/gpu_context.h"

namespace hvd {
namespace {

constexpr std::uint32_t kKnownFlags = HVD_WAIT_FOLLOWS | HVD_ON_DEMAND | HVD_GRAPH_WAITS;

thread_local const GpuStream* stream_in_allocator = nullptr;

template <typename... Values>
[[noreturn]] void reject(fmt::format_string<Values...> format, Values&&... values) {
  throw Error(ErrorKind::kInvalidArgument, fmt::format(format, std::forward<Values>(values)...));
}

std::string_view read_name(const char* text, std::string_view what) {
  if (text == nullptr) return {};
  const std::size_t length = ::strnlen(text, HVD_MAX_NAME_BYTES + 1);
  if (length > HVD_MAX_NAME_BYTES)
    reject("the {} has more than {} bytes", what, +HVD_MAX_NAME_BYTES);
  return {text, length};
}

std::optional<ReduceOp> op_of(hvd_reduce_op op) {
  switch (op) {
    case HVD_AVERAGE:
      return ReduceOp::kAverage;
    case HVD_SUM:
      return ReduceOp::kSum;
    case HVD_ADASUM:
      return ReduceOp::kAdasum;
    case HVD_MIN:
      return ReduceOp::kMin;
    case HVD_MAX:
      return ReduceOp::kMax;
    case HVD_PRODUCT:
      return ReduceOp::kProduct;
    default:
      return std::nullopt;
  }
}

void read_reduction(const hvd_options& options, const Membership& members,
                    Description& description) {
  if (!std::isfinite(options.prescale) || !std::isfinite(options.postscale)) {
    reject("the scale factors must be finite, but are {} and {}", options.prescale,
           options.postscale);
  }
  const std::optional<ReduceOp> known_op = op_of(options.op);
  if (!known_op) {
    reject("reduction {} is none of Average, Sum, Adasum, Min, Max and Product", options.op);
  }
  description.op = *known_op;
  description.prescale = options.prescale;
  description.postscale = options.postscale;
  for (const TensorType& tensor : description.tensors) {
    if (tensor.type == DataType::kBool && (options.prescale != 1 || options.postscale != 1)) {
      reject("a bool tensor cannot be scaled");
    }
    const ReduceOp op = description.op;
    if ((is_complex(tensor.type) && (op == ReduceOp::kMin || op == ReduceOp::kMax)) ||
        (op == ReduceOp::kAdasum && !is_real_float(tensor.type))) {
      reject("Tensor type {} is not supported by {}", name_of(tensor.type), name_of(op));
    }
  }
  const int count = description.is_on_gpu ? std::ranges::max(members.hosts) + 1 : members.size();
  if (description.op == ReduceOp::kAdasum &&
      (description.kind != Collective::kAllreduce || !std::has_single_bit(unsigned(count)))) {
    reject("Adasum is for an allreduce over a power of two of {}; there are {}",
           description.is_on_gpu ? "hosts, with GPU tensors" : "ranks", count);
  }
}

void read_type(const hvd_tensor& tensor, TensorType& type) {
  if (tensor.device_type != HVD_DEVICE_CPU && tensor.device_type != HVD_DEVICE_CUDA) {
    reject("device type {} is not supported; the tensor must be on the CPU or a CUDA GPU",
           tensor.device_type);
  }
  if (tensor.dtype < 0 || tensor.dtype >= kDataTypeCount)
    reject("{} is no data type", tensor.dtype);
  if (tensor.ndim < 0 || tensor.ndim > HVD_MAX_DIMENSIONS) {
    reject("a tensor has {} dimensions, but 0 to {} are allowed", tensor.ndim, +HVD_MAX_DIMENSIONS);
  }
  if (tensor.ndim > 0 && tensor.shape == nullptr) reject("a tensor's shape is NULL");
  type.type = static_cast<DataType>(tensor.dtype);
  type.shape.assign(tensor.shape, tensor.shape + tensor.ndim);
}

Buffers read_buffers(const hvd_tensor& tensor, const TensorType& type) {
  auto bytes = static_cast<std::int64_t>(size_of(type.type));
  std::int64_t row_bytes = bytes;
  for (auto extent = type.shape.rbegin(); extent != type.shape.rend(); ++extent) {
    row_bytes = bytes;
    if (*extent < 0 || __builtin_mul_overflow(row_bytes, *extent, &bytes)) {
      reject("the shape [{}] is negative or too large", fmt::join(type.shape, ", "));
    }
  }
  if (bytes > 0 && tensor.input == nullptr) reject("a tensor's input is NULL");
  return {static_cast<const std::byte*>(tensor.input), static_cast<std::byte*>(tensor.output),
          static_cast<std::size_t>(bytes), static_cast<std::size_t>(row_bytes)};
}

bool overlaps(const Buffers& buffers, std::size_t output_bytes) {
  const auto input = reinterpret_cast<std::uintptr_t>(buffers.input);
  const auto output = reinterpret_cast<std::uintptr_t>(buffers.output);
  return input < output + output_bytes && output < input + buffers.bytes;
}

void check_output(const Buffers& buffers, std::size_t output_bytes, bool may_be_input) {
  if (output_bytes == 0) return;
  if (buffers.output == nullptr) reject("a tensor's output is NULL");
  if (may_be_input && buffers.input == buffers.output) return;
  if (overlaps(buffers, output_bytes)) reject("a tensor's output overlaps its input");
}

void check_place(const hvd_tensor& tensor, const hvd_tensor& first, DataType type) {
  const bool is_on_gpu = tensor.device_type == HVD_DEVICE_CUDA;
  if (tensor.device_type != first.device_type ||
      (is_on_gpu && (tensor.device_index != first.device_index || tensor.stream != first.stream))) {
    reject("the tensors of a group must be on the same device, and have the same stream");
  }
  const std::size_t alignment = size_of(type) / (is_complex(type) ? 2 : 1);
  const auto bits = reinterpret_cast<std::uintptr_t>(tensor.input) |
                    reinterpret_cast<std::uintptr_t>(tensor.output);
  if (is_on_gpu && bits % alignment != 0) reject("a tensor on a GPU is not aligned to its type");
}

void read_tensors(const Call& call, const Membership& members, Operation& operation) {
  if (call.count == 0 || call.tensors == nullptr) reject("there is no tensor");
  operation.description.is_on_gpu = call.tensors->device_type == HVD_DEVICE_CUDA;
  std::vector<TensorType>& types = operation.description.tensors;
  for (hvd_tensor tensor : std::span(call.tensors, call.count)) {
    if (call.kind == Collective::kReceive) tensor.input = tensor.output;
    types.resize(operation.buffers.size() + 1);
    TensorType& type = types.back();
    read_type(tensor, type);
    const Buffers& buffers = operation.buffers.emplace_back(read_buffers(tensor, type));
    check_place(tensor, *call.tensors, type.type);
    if (call.kind == Collective::kReducescatter) {
      if (type.shape.empty()) reject("it does not support scalar inputs, which have no rows");
      const Range own_rows =
          share_of_rows(type.shape.front(), members.own_index().value(), members.size());
      check_output(buffers, own_rows.size * buffers.row_bytes, false);
    } else if (!has_free_rows(call.kind) && call.kind != Collective::kSend) {
      check_output(buffers, buffers.bytes, true);
    }
  }
}

Allocator read_allocator(const hvd_options& options, const Operation& operation) {
  if (options.allocate == nullptr) reject("the options have no allocator for the result");
  return [allocate = options.allocate, context = options.allocator_context, &operation](
             std::size_t tensor, std::span<const std::int64_t> shape, std::size_t bytes) {
    const LibraryCall call;
    stream_in_allocator = operation.gpu ? operation.gpu->runs_on() : nullptr;
    const ScopeExit reset([] { stream_in_allocator = nullptr; });
    void* memory =
        allocate(context, tensor, shape.data(), static_cast<std::int32_t>(shape.size()), bytes);
    if (operation.gpu) operation.gpu->await_allocation();
    return memory;
  };
}

std::vector<std::int64_t> read_splits(const std::int64_t* splits, std::int64_t rows, int size) {
  if (splits == nullptr) {
    if (rows % size != 0) {
      reject(
          "the first dimension, {}, is not an even multiple of the number of workers, {}; "
          "give splits",
          rows, size);
    }
    return std::vector<std::int64_t>(size, rows / size);
  }
  std::int64_t unsent = rows;
  for (const std::int64_t split : std::span(splits, size)) {
    if (split < 0) reject("a split is negative: {}", split);
    if (split > unsent)
      reject("Sum of splits entries is greater than the first dimension, {}", rows);
    unsent -= split;
  }
  return {splits, splits + size};
}

int read_member(int rank, std::string_view role, const ProcessSet& set) {
  if (set.members.index_of(rank)) return rank;
  if (set.id == 0)
    reject("{} is an invalid {} rank in a job of {} ranks", rank, role, set.members.size());
  reject("{} is an invalid {} rank in the process set [{}]; give a member's rank in the job", rank,
         role, fmt::join(set.members.ranks, ", "));
}

void read_details(const Call& call, const hvd_options& options, const ProcessSet& set,
                  Operation& operation) {
  Description& description = operation.description;
  const Membership& members = set.members;
  if (!set.engine) {
    reject("Invalid process set id {}: rank {} is not a member of the provided process set, [{}]",
           set.id, members.own_rank, fmt::join(members.ranks, ", "));
  }
  if ((options.flags & ~kKnownFlags) != 0) reject("the flags {:#x} are unknown", options.flags);
  if (call.kind == Collective::kJoin || call.kind == Collective::kBarrier)
    description.tensors.clear();
  if (call.kind == Collective::kJoin) {
    if (!description.name.empty()) reject("it takes no name");
    operation.found_rank = call.found_rank;
  } else if (call.kind != Collective::kBarrier) {
    read_tensors(call, members, operation);
  }
  if (has_free_rows(call.kind)) operation.allocate = read_allocator(options, operation);

  if (call.kind == Collective::kAllreduce || call.kind == Collective::kReducescatter) {
    read_reduction(options, members, description);
  } else if (call.kind == Collective::kBroadcast) {
    description.root = read_member(call.root, "root", set);
  } else if (is_pairwise(call.kind)) {
    if (call.is_from_any_rank) {
      if (members.size() == 1) reject("its process set has no other rank to receive from");
      std::ranges::remove_copy(members.ranks, std::back_inserter(operation.senders),
                               members.own_rank);
      operation.found_rank = call.found_rank;
    } else {
      description.root = read_member(call.root, "peer", set);
    }
    description.terms = std::to_string(set.serial);
  } else if (call.kind == Collective::kAlltoall && !description.tensors.front().shape.empty()) {
    const std::int64_t rows = description.tensors.front().shape.front();
    operation.send_rows = read_splits(call.send_rows, rows, members.size());
    operation.received_rows = call.received_rows;
  }
}

// ---- A call that reuses a finished operation

bool is_text(const char* given, const std::string& known) {
  return given == nullptr ? known.empty() : std::strcmp(given, known.c_str()) == 0;
}

// The encoding tells 0 from -0.
bool have_same_bits(double first, double second) {
  return std::bit_cast<std::uint64_t>(first) == std::bit_cast<std::uint64_t>(second);
}

// Whether the call is an allreduce of one tensor on the CPU, with the description `last`.
bool repeats(const Call& call, const hvd_options& options, const Description& last) {
  if (call.kind != Collective::kAllreduce || last.kind != call.kind || call.count != 1 ||
      call.tensors == nullptr || last.tensors.size() != 1) {
    return false;
  }
  const hvd_tensor& tensor = *call.tensors;
  const TensorType& type = last.tensors.front();
  if (tensor.device_type != HVD_DEVICE_CPU || tensor.dtype != static_cast<hvd_dtype>(type.type) ||
      tensor.ndim != std::ssize(type.shape) || (tensor.ndim > 0 && tensor.shape == nullptr)) {
    return false;
  }
  for (std::int32_t axis = 0; axis < tensor.ndim; ++axis) {
    if (tensor.shape[axis] != type.shape[axis]) return false;
  }
  // Whether Adasum is allowed depends on the process set.
  return op_of(options.op) == last.op && last.op != ReduceOp::kAdasum &&
         have_same_bits(options.prescale, last.prescale) &&
         have_same_bits(options.postscale, last.postscale) && is_text(options.name, last.name) &&
         (last.name.empty() || is_text(options.scope, last.scope));
}

// Takes only the new addresses. Returns false for any call that needs more checks than these.
bool read_repeat(const Call& call, const hvd_options& options, const ProcessSet& set,
                 Operation& operation) {
  if (!set.engine || (options.flags & ~kKnownFlags) != 0 ||
      !repeats(call, options, operation.description)) {
    return false;
  }
  Buffers& buffers = operation.buffers.front();
  buffers.input = static_cast<const std::byte*>(call.tensors->input);
  buffers.output = static_cast<std::byte*>(call.tensors->output);
  return buffers.input != nullptr && buffers.output != nullptr &&
         (buffers.input == buffers.output || !overlaps(buffers, buffers.bytes));
}

// Resets each field, since assigning a new Operation would free its memory. The structured binding
// fails to compile when a field is added.
void forget_description(Operation& operation) {
  auto& [scope, name, kind, op, prescale, postscale, root, terms, tensors, is_on_gpu] =
      operation.description;
  scope.clear();
  terms.clear();
  op = ReduceOp::kSum;
  prescale = postscale = 1;
  root = 0;
  is_on_gpu = false;
  operation.buffers.clear();
  operation.allocate = nullptr;
  operation.received_rows = nullptr;
  operation.found_rank = nullptr;
  operation.senders.clear();
  operation.encoded.clear();
}

}  // namespace

const GpuStream* allocating_stream() { return stream_in_allocator; }

void check_struct_size(std::size_t struct_size, std::size_t known_size, std::string_view type) {
  if (struct_size == known_size) return;
  reject(
      "{}.struct_size is {}, but this library knows only {}. Start from the struct's _INIT "
      "macro, and use a library that is no older than hvd.h",
      type, struct_size, known_size);
}

const hvd_options& options_of(const Call& call) {
  static constexpr hvd_options kDefaults = HVD_OPTIONS_INIT;
  if (call.options == nullptr) return kDefaults;
  check_struct_size(call.options->struct_size, sizeof(hvd_options), "hvd_options");
  return *call.options;
}

void read_operation(const Call& call, const ProcessSet& set, GpuContext& gpu,
                    Operation& operation) {
  const hvd_options& options = options_of(call);
  operation.is_blocking = (options.flags & HVD_WAIT_FOLLOWS) != 0;
  operation.is_on_demand = (options.flags & HVD_ON_DEMAND) != 0;
  operation.is_awaited_by_graph = (options.flags & HVD_GRAPH_WAITS) != 0;
  operation.notify = options.notify;
  operation.notify_context = options.notify_context;
  operation.restart();
  if (read_repeat(call, options, set, operation)) return;
  forget_description(operation);
  Description& description = operation.description;
  description.kind = call.kind;
  description.name = read_name(options.name, "name");
  if (!description.name.empty()) description.scope = read_name(options.scope, "scope");
  try {
    read_details(call, options, set, operation);
    if (description.is_on_gpu) {
      operation.gpu =
          gpu.use(call.tensors->device_index, static_cast<cuda::Stream>(call.tensors->stream));
    }
  } catch (const Error& fault) {
    reject("cannot start {} of {}: {}", name_of(call.kind),
           description.name.empty() ? "an unnamed tensor" : operation.label(), fault.what());
  }
}

namespace {

// Programs that were built before it had `allgather` pass this size.
constexpr std::size_t kFirstInitOptionsSize = offsetof(hvd_init_options, allgather);

void require(bool holds, const std::string& otherwise) {
  if (!holds) throw Error(ErrorKind::kInvalidArgument, otherwise);
}

ProgramCommunicator read_communicator(const hvd_init_options& options) {
  const hvd_communicator& given = *options.communicator;
  require(given.size >= 1 && given.size <= kMaxRanks && given.rank >= 0 && given.rank < given.size,
          fmt::format("the communicator says that this is rank {} of {}; a job has 1 to {} ranks",
                      given.rank, given.size, kMaxRanks));
  require(given.broadcast != nullptr, "the communicator's broadcast is NULL");
  const Broadcast broadcast = [&given](std::string& bytes) {
    if (given.broadcast(given.context, bytes.data(), bytes.size()) == 0) return;
    throw Error(ErrorKind::kJobFailed, "the communicator's broadcast failed");
  };
  if (options.struct_size == kFirstInitOptionsSize || options.allgather == nullptr) {
    return {given.rank, given.size, broadcast};
  }
  const Allgather allgather = [&given, &options](const std::string& own) {
    std::string all(own.size() * given.size, '\0');
    if (options.allgather(given.context, own.data(), all.data(), own.size()) == 0) return all;
    throw Error(ErrorKind::kJobFailed, "the communicator's allgather failed");
  };
  return {given.rank, given.size, encrypted_broadcast(broadcast, allgather, given.rank)};
}

}  // namespace

JoinRequest read_init_options(const hvd_init_options* options) {
  JoinRequest request;
  if (options == nullptr) return request;
  if (options->struct_size != kFirstInitOptionsSize) {
    check_struct_size(options->struct_size, sizeof(*options), "hvd_init_options");
  }
  if (options->interrupted != nullptr) {
    request.check = [options] {
      if (options->interrupted(options->context) == 0) return;
      throw Error(ErrorKind::kInterrupted, "init was interrupted");
    };
  }
  if (options->rank_count > 0) {
    require(options->ranks != nullptr, "ranks is NULL");
    require(options->rank_count <= kMaxRanks,
            fmt::format("the list of ranks is longer than the limit of {}", kMaxRanks));
    require(options->communicator == nullptr, "give a list of ranks or a communicator, not both");
    request.ranks.assign(options->ranks, options->ranks + options->rank_count);
  }
  if (options->agreement != nullptr) request.agreement = options->agreement;
  if (options->communicator != nullptr) {
    request.communicator = read_communicator(*options);
  }
  return request;
}

}  // namespace hvd
