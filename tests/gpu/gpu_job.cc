#include "gpu_job.h"

#include <catch2/catch.hpp>
#include <cstring>
#include <utility>

#include "double/control.h"
#include "runtime/engine/executor.h"
#include "runtime/gpu/gpu_context.h"

namespace hvd::testing {

Machines any_machines() {
  Machines machines =
      GENERATE(Machines{}, Machines{.name = "two hosts", .hosts = "aba"},
               Machines{"the oldest versions",
                        {{"nccl_version", 21003}, {"driver_version", 11030}, {"memory_pools", 0}}},
               Machines{.name = "async completion", .completes_on_stream = true},
               Machines{"no kernels", {{"module_error", 222}}},
               Machines{.name = "no NCCL", .has_nccl = false},
               Machines{.name = "a shared GPU", .share_a_gpu = true});
  return machines;
}

GpuCall::GpuCall(GpuRank& rank, const Spec& spec)
    : rank_(&rank), device_(rank.device), stream_(rank.stream) {
  const auto set = rank.runtime.process_sets().find(spec.process_set);
  const std::size_t width = size_of(spec.type);
  std::vector<std::int64_t> rows(spec.inputs.size());
  std::vector<hvd_tensor> tensors;
  for (const Bytes& input : spec.inputs) {
    void* memory = inputs_.emplace_back(allocate(input.size()));
    if (!input.empty()) simgpu_write(memory, input.data(), input.size(), stream_);
    std::int64_t& count = rows[tensors.size()] = static_cast<std::int64_t>(input.size() / width);
    std::size_t bytes = has_free_rows(spec.kind) ? 0 : input.size();
    if (spec.kind == Collective::kReducescatter) {
      bytes =
          share_of_rows(count, set->members.own_index().value(), set->members.size()).size * width;
    }
    outputs_.emplace_back(spec.is_in_place ? memory : allocate(bytes), bytes);
    tensors.push_back({memory, outputs_.back().first, &count, 1, static_cast<hvd_dtype>(spec.type),
                       HVD_DEVICE_CUDA, device_, stream_});
  }
  hvd_options options = HVD_OPTIONS_INIT;
  options.name = spec.name.c_str();
  options.flags = spec.wait_follows ? HVD_WAIT_FOLLOWS : 0;
  options.op = spec.op;
  options.prescale = spec.prescale;
  options.postscale = spec.postscale;
  options.process_set = spec.process_set;
  options.allocator_context = this;
  options.allocate = [](void* context, std::size_t index, const std::int64_t* /*shape*/,
                        std::int32_t /*ndim*/, std::size_t bytes) -> void* {
    auto& self = *static_cast<GpuCall*>(context);
    if (bytes == 0) return nullptr;
    void* memory = simgpu_allocate(self.device_, bytes, allocating_stream()->handle());
    simgpu_record_stream(memory, self.stream_);
    self.outputs_.at(index) = {self.own_memory_.emplace_back(memory), bytes};
    return memory;
  };
  read_operation({spec.kind, tensors.data(), tensors.size(), &options, spec.root,
                  spec.send_rows.empty() ? nullptr : spec.send_rows.data()},
                 *set, rank.runtime.gpu(), operation_);
  queue_ = set->engine.get();
  if (is_pairwise(spec.kind)) queue_ = &rank.runtime.point_to_point();
  queue_->submit(operation_);
}

GpuCall::~GpuCall() {
  queue_->wait(operation_, Deadline::never());
  if (!has_waited_) operation_.gpu->hold_back_caller();
  for (void* memory : own_memory_) simgpu_free(memory);
}

void GpuCall::wait() {
  queue_->wait(operation_, Deadline::never());
  if (operation_.error) throw Error(*operation_.error);
  if (std::exchange(has_waited_, true)) return;
  rank_->runtime.gpu().await(*operation_.gpu, Deadline::never());
  rank_->runtime.gpu().conclude(*operation_.gpu);
}

std::vector<Bytes> GpuCall::results() {
  wait();
  std::vector<Bytes> results;
  for (const auto& [memory, bytes] : outputs_) {
    Bytes& result = results.emplace_back(bytes);
    if (bytes > 0) simgpu_read(result.data(), memory, bytes, stream_);
  }
  return results;
}

Floats GpuCall::floats() {
  const std::vector<double> values = decode_floats(DataType::kFloat32, results().front());
  return {values.begin(), values.end()};
}

void* GpuCall::allocate(std::size_t bytes) {
  return bytes == 0 ? nullptr : own_memory_.emplace_back(simgpu_allocate(device_, bytes, stream_));
}

GpuRank::GpuRank(LocalJob& owner, const Settings& settings, int device_index)
    : job(&owner), runtime(settings), rank(settings.rank) {
  use_device(device_index);
}

void GpuRank::use_device(int index) {
  device = index;
  stream = simgpu_create_stream(index);
}

float GpuRank::sum(float value, int process_set) {
  return GpuCall(*this, {.inputs = {bytes_of(Floats{value})}, .process_set = process_set})
      .floats()
      .front();
}

void GpuRank::barrier() {
  Operation operation{};
  runtime.engine().run(operation);
}

void await_counter(const char* name, std::int64_t value) {
  while (simgpu_counter(name) < value) std::this_thread::sleep_for(std::chrono::milliseconds(1));
}

void run_gpu_job(int size, const Machines& machines, const std::function<void(GpuRank&)>& body) {
  INFO(machines.name << ", " << size << " ranks");
  simgpu_reset();
  for (const auto& [name, value] : machines.options) simgpu_set_option(name.c_str(), value);
  const Environment environment(
      {{"HOROVOD_FORCE_CUDA", SIMULATED_GPU_PATH},
       {"HOROVOD_FORCE_NCCL", machines.has_nccl ? SIMULATED_GPU_PATH : "/no/libnccl.so.2"}});
  LocalJob job(size);
  CHECK_NOTHROW(run_ranks(size, [&](int rank) {
    const Settings settings{
        .rank = rank,
        .size = size,
        .host = machines.hosts.empty() ? "localhost" : machines.hosts.substr(rank, 1),
        .rendezvous = job.address(),
        .tuning = machines.tuning,
        .stall_shutdown = machines.stall_shutdown,
        .log_level = LogLevel::kError,
        .completes_on_stream = machines.completes_on_stream,
        .gpus = std::make_shared<Gpus>(environment)};
    GpuRank own(job, settings, machines.share_a_gpu ? 0 : rank);
    body(own);
  }));
}

}  // namespace hvd::testing
