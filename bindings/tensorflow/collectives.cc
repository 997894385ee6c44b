#include "collectives.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "call.h"
#include "old_versions.h"

namespace hvd::tf {
namespace {

struct Place {
  std::int32_t position = 0;
  std::int32_t size = 0;
};

Place place_of(const Call& call) {
  Place place;
  check(hvd_get_place_in_set(call.node().options().process_set, &place.position, &place.size));
  return place;
}

void add_inputs(Call& call) {
  const int count = api().count_inputs(call.context());
  for (int index = 0; index < count; ++index) call.add(call.input(index).get());
}

// An input that nothing else reads, such as most gradients, becomes the output.
void add_inputs_with_like_outputs(Call& call) {
  const int count = api().count_inputs(call.context());
  const Status status;
  for (int index = 0; index < count; ++index) {
    hvd_tensor& tensor = call.add(call.input(index).get());
    int forwarded = 0;
    const Owned<TF_Tensor> output(api().forward_or_allocate(
        call.context(), &index, 1, index, tensor.shape, tensor.ndim, &forwarded, status.get()));
    status.check();
    tensor.output = api().data_of(output.get());
  }
}

hvd_status allreduce(Call& call) {
  add_inputs_with_like_outputs(call);
  return hvd_allreduce(call.tensors(), call.count(), call.options(), call.request());
}

hvd_status allgather(Call& call) {
  add_inputs(call);
  return hvd_allgather(call.tensors(), call.count(), call.options(), call.request());
}

hvd_status start_broadcast(Call& call) {
  return hvd_broadcast(call.tensors(), call.count(), call.node().root(), call.options(),
                       call.request());
}

hvd_status broadcast(Call& call) {
  add_inputs_with_like_outputs(call);
  return start_broadcast(call);
}

// TensorFlow gives a variable new memory while a tensor still reads the old, and has us copy it.
// A broadcast would overwrite the copy, but it may be refused.
thread_local Owned<TF_Tensor> previous_value;
void put_off_copy(Context* /*context*/, TF_Tensor* from, TF_Tensor* to) {
  previous_value.reset(from);
  api().delete_tensor(to);
}

hvd_status broadcast_variables(Call& call) {
  if (!api().reaches_variables()) {
    throw Fault(kUnimplemented,
                "the C API of this build of TensorFlow cannot write to variables. Build the graph "
                "again with it, or use another version");
  }
  const int count = api().count_inputs(call.context());
  const bool has_references = api().count_outputs(call.context()) > 0;
  const Status status;
  for (int index = 0; index < count; ++index) {
    TF_Tensor* variable = nullptr;
    api().get_variable(call.context(), index, false, false, false, put_off_copy, &variable,
                       status.get());
    const Owned<TF_Tensor> previous = std::move(previous_value);
    status.check();
    hvd_tensor& tensor = call.add(call.keep(Owned<TF_Tensor>(variable)));
    tensor.output = api().data_of(variable);
    if (has_references) api().forward_reference(call.context(), index, index);
    if (previous == nullptr || api().bytes_of(previous.get()) == 0) continue;
    const std::size_t bytes = api().bytes_of(previous.get());
    if (tensor.device_type == HVD_DEVICE_CPU) {
      std::memcpy(tensor.output, api().data_of(previous.get()), bytes);
    } else {
      check(hvd_gpu_copy(tensor.device_index, tensor.output, api().data_of(previous.get()), bytes));
    }
  }
  return start_broadcast(call);
}

std::vector<std::int64_t> read_splits(const TF_Tensor* splits, std::int32_t ranks) {
  if (api().count_dimensions(splits) != 1) {
    throw Fault(kInvalidArgument, "it needs a 1D splits tensor");
  }
  const std::int64_t count = api().dimension(splits, 0);
  if (count != 0 && count != ranks) {
    throw Fault(kInvalidArgument, "Number of entries in splits is " + std::to_string(count) +
                                      ", but there are " + std::to_string(ranks) + " ranks");
  }
  const auto* first = static_cast<const std::int32_t*>(api().data_of(splits));
  return {first, first + count};
}

hvd_status alltoall(Call& call) {
  const std::int32_t ranks = place_of(call).size;
  const std::vector<std::int64_t> sent = read_splits(call.input(1).get(), ranks);
  call.add(call.input(0).get());
  auto* output = static_cast<std::int32_t*>(call.allocate_output(
      1, kInt32, std::array<std::int64_t, 1>{ranks}, ranks * sizeof(std::int32_t)));
  const auto received = std::make_shared<std::vector<std::int64_t>>(ranks);
  call.epilogue = [received, output] {
    if (!std::in_range<std::int32_t>(std::ranges::max(*received))) {
      throw Fault(kInvalidArgument, "a rank sent more rows than a 32-bit integer can count");
    }
    std::ranges::copy(*received, output);
  };
  return hvd_alltoall(call.tensors(), sent.empty() ? nullptr : sent.data(), received->data(),
                      call.options(), call.request());
}

hvd_status reducescatter(Call& call) {
  if (const hvd_reduce_op op = call.node().options().op; op != HVD_AVERAGE && op != HVD_SUM) {
    throw Fault(kAborted, "it only supports AVERAGE and SUM");
  }
  const auto [position, ranks] = place_of(call);
  const int count = api().count_inputs(call.context());
  for (int index = 0; index < count; ++index) {
    const Owned<TF_Tensor> input = call.input(index);
    hvd_tensor& tensor = call.add(input.get());
    if (tensor.ndim == 0) continue;  // The library reports this error.
    std::vector<std::int64_t> shape(tensor.shape, tensor.shape + tensor.ndim);
    const std::int64_t rows = shape.front();
    shape.front() = rows / ranks + (position < rows % ranks ? 1 : 0);
    const std::size_t bytes = rows == 0 ? 0 : api().bytes_of(input.get()) / rows * shape.front();
    tensor.output = call.allocate_output(index, api().type_of(input.get()), shape, bytes);
  }
  return hvd_reducescatter(call.tensors(), call.count(), call.options(), call.request());
}

hvd_status join(Call& call) {
  void* last_rank = call.allocate_output(0, kInt32, {}, sizeof(std::int32_t));
  hvd_options options = *call.options();
  options.name = nullptr;
  return hvd_join(static_cast<std::int32_t*>(last_rank), &options, call.request());
}

hvd_status step(Call& call) {
  add_inputs_with_like_outputs(call);
  auto* members = static_cast<std::int32_t*>(
      call.allocate_output(static_cast<int>(call.count()), kInt32, {}, sizeof(std::int32_t)));
  StepState& state = call.node().step();
  const std::int64_t run_count = ++state.runs;
  hvd_report_step(reinterpret_cast<std::uintptr_t>(&state));
  const auto header = std::make_shared<StepHeader>(state.layout, state.asks_for_check(run_count));
  call.epilogue = [header, members, run_count, &state, &call] {
    *members = header->members();
    if (!header->is_check_due()) return;
    call.blocking_epilogue = [&, run_count] { state.check_replicas(call.name(), run_count); };
  };
  return header->reduce({call.tensors(), call.count()}, *call.options(), call.request());
}

struct Kernel {
  using Arguments = std::array<const char*, 3>;

  const char* op_type;
  Call::Start start;
  Arguments data;     // They stay on a GPU unless tensors are staged.
  Arguments on_host;  // These are always in host memory.
  bool works_in_place = false;
};

constexpr std::array kKernels{
    Kernel{"HorovodAllreduce", allreduce, {"tensor", "sum"}},
    Kernel{"HorovodGroupedAllreduce", allreduce, {"tensors", "sum"}},
    Kernel{"HorovodAllgather", allgather, {"tensor", "output"}},
    Kernel{"HorovodGroupedAllgather", allgather, {"tensors", "outputs"}},
    Kernel{"HorovodBroadcast", broadcast, {"tensor", "output"}},
    Kernel{"HorovodBroadcastInplace", broadcast_variables, {"tensor_refs"}, {}, true},
    Kernel{
        "HorovodBroadcastInplaceResource", broadcast_variables, {"resources"}, {"resources"}, true},
    Kernel{"HorovodAlltoall", alltoall, {"tensor", "output"}, {"splits", "received_splits"}},
    Kernel{"HorovodReducescatter", reducescatter, {"tensor", "output"}},
    Kernel{"HorovodGroupedReducescatter", reducescatter, {"tensors", "outputs"}},
    Kernel{"HorovodJoin", join, {}, {"output"}},
    Kernel{"HorovodStep", step, {}, {"tensors", "sums", "members"}},
};

void keep_on_host(AsyncKernel& kernel, const Kernel::Arguments& arguments) {
  for (const char* argument : arguments) {
    if (argument != nullptr) kernel.on_host.push_back(argument);
  }
}

void register_async_kernel(const AsyncKernel& kernel) {
  if (api().new_async_kernel == nullptr) return register_through_old_abi(kernel);
  TF_KernelBuilder* builder = api().new_async_kernel(kernel.op_type, kernel.device, kernel.create,
                                                     kernel.compute, kernel.destroy);
  for (const char* argument : kernel.on_host) api().keep_on_host(builder, argument);
  const Status status;
  api().register_kernel(kernel.op_type, builder, status.get());
  status.check();
}

// TensorFlow passes no user context to a kernel's functions, so each kernel has its own
// instantiation.
template <std::size_t kIndex>
void register_kernel(Placement placement) {
  static constexpr const Kernel& kKernel = kKernels[kIndex];
  if (placement == Placement::kStagedGpu && kKernel.works_in_place) return;
  const Create on_host = [](Construction* it) { return Node::create(it, kKernel.op_type, false); };
  const Create on_gpu = [](Construction* it) { return Node::create(it, kKernel.op_type, true); };
  const bool uses_gpu = placement == Placement::kGpu && kKernel.data.front() != nullptr;
  AsyncKernel kernel{.op_type = kKernel.op_type,
                     .device = placement == Placement::kCpu ? "CPU" : "GPU",
                     .create = uses_gpu ? on_gpu : on_host,
                     .compute =
                         [](void* node, Context* context, TF_AsyncOpKernelDoneCallback* done) {
                           Call::run(kKernel.start, *static_cast<Node*>(node), context, done);
                         },
                     .destroy = Node::destroy};
  if (placement != Placement::kCpu) keep_on_host(kernel, kKernel.on_host);
  if (placement == Placement::kStagedGpu) keep_on_host(kernel, kKernel.data);
  register_async_kernel(kernel);
}

}  // namespace

void register_collectives(Placement placement) {
  [&]<std::size_t... kIndices>(std::index_sequence<kIndices...>) {
    (register_kernel<kIndices>(placement), ...);
  }(std::make_index_sequence<kKernels.size()>());
}

}  // namespace hvd::tf
