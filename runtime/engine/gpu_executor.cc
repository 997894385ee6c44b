#include "runtime/engine/gpu_executor.h"

#include <algorithm>
#include <array>
#include <utility>

#include "backends/gpu/gpu_stream.h"
#include "backends/gpu/nccl_collectives.h"
#include "common/scope_exit.h"
#include "common/wire.h"
#include "runtime/engine/operation_queue.h"
#include "runtime/gpu/batch_trigger.h"

namespace hvd {
namespace {

// ---- Runs a batch of GPU tensors on the CPU's backend, through pinned host memory.

struct Upload {
  std::byte* to;
  const std::byte* from;
  std::size_t bytes;
};

// The host waits for the inputs. The upload of the results is only queued on the stream.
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

// A batch cannot start before its last input is ready, so a larger one would not overlap backward.
constexpr std::size_t kMaxBatchBytes = std::size_t{32} << 20;

// Uploads the neutral elements of a rank in join(). All pieces of a batch have one type, so each
// stays aligned.
GpuMemory upload_stand_ins(const Batch& batch, GpuStream& stream) {
  std::size_t bytes = 0;
  for (const Piece& piece : batch)
    bytes += piece.operation->is_stand_in ? piece.buffers().bytes : 0;
  GpuMemory memory = stream.allocate(bytes);
  for (std::byte* next = memory.get(); const Piece& piece : batch) {
    if (!piece.operation->is_stand_in) continue;
    Buffers& buffers = piece.buffers();
    stream.upload(next, buffers.input, buffers.bytes);
    buffers.input = buffers.output = std::exchange(next, next + buffers.bytes);
  }
  return memory;
}

}  // namespace

GpuExecutor::GpuExecutor(GpuContext& context, Executor& executor, const Membership& members,
                         std::size_t fusion_threshold, Recorder recorder)
    : context_(&context),
      executor_(&executor),
      members_(&members),
      rank_(members.own_index().value()),
      fusion_threshold_(std::min(fusion_threshold, kMaxBatchBytes)),
      recorder_(std::move(recorder)) {}

void GpuExecutor::count(std::span<Operation* const> operations, int change) {
  for (const Operation* operation : operations) {
    if (!operation->gpu) continue;
    const int device = operation->gpu->gpu().index();
    pending_by_device_[device] += change;
    if (pending_by_device_[device] == 0) pending_by_device_.erase(device);
  }
}

bool GpuExecutor::reserve_launch() {
  const bool is_as_before = !last_devices_.empty() && pending_by_device_.size() == 1 &&
                            pending_by_device_.contains(last_devices_[rank_]);
  if (is_as_before) reservation_ = context_->order().reserve(members_->process_set);
  return reservation_ != nullptr;
}

void GpuExecutor::note_departure(std::uint64_t finished_rounds, const Error& cause) {
  const std::scoped_lock lock(mutex_);
  if (finished_rounds >= last_possible_round_) return;
  last_possible_round_ = finished_rounds;
  departure_ = cause;
  if (last_reserved_round_ > finished_rounds) {
    context_->fail(Error(cause.kind(),
                         std::string("launched an operation that cannot finish. ") + cause.what()));
  }
}

void GpuExecutor::run_reserved(std::span<Operation* const> operations, std::uint64_t round) {
  LaunchOrder::Reservation reservation = std::move(reservation_);
  {
    const std::scoped_lock lock(mutex_);
    if (round > last_possible_round_) throw Error(departure_.value());
    last_reserved_round_ = round;
  }
  context_->communicators().throw_if_aborted();
  GpuPath& path = path_for(last_devices_);
  if (!path.uses_nccl) reservation.reset();
  run_batches(operations, last_devices_[rank_], path);
}

// One small allreduce decides both the launch order, and whether any rank has changed its device.
void GpuExecutor::run(std::span<Operation* const> operations) {
  cancel_reservation();
  Devices own;
  for (const Operation* operation : operations) own.push_back(device_of(*operation));
  const bool is_as_before =
      !last_devices_.empty() && std::ranges::count(own, last_devices_[rank_]) == std::ssize(own);
  std::optional<LaunchOrder::Turn> turn(std::in_place, context_->order(), members_->process_set);
  std::array<std::uint64_t, 2> latest{turn->proposal(), is_as_before ? 0U : 1U};
  const auto bytes = std::as_writable_bytes(std::span(latest));
  executor_->backend().allreduce({bytes.data(), bytes.size()}, {bytes.data(), bytes.size()},
                                 {DataType::kUint64, ReduceOp::kMax});
  const bool has_turn = turn->await(latest[0]);
  context_->communicators().throw_if_aborted();

  const std::map<Devices, Operations> groups =
      latest[1] == 0
          ? std::map<Devices, Operations>{{last_devices_, {operations.begin(), operations.end()}}}
          : sort_by_devices(operations, own);
  for (const auto& [devices, group] : groups) {
    GpuPath staged;
    GpuPath& path = has_turn ? path_for(devices) : staged;
    // Staging waits for the GPU, so release the turn for other sets.
    if (!path.uses_nccl && groups.size() == 1) turn.reset();
    run_batches(group, devices[rank_], path);
  }
}

std::int32_t GpuExecutor::device_of(const Operation& operation) const {
  if (operation.gpu) return operation.gpu->gpu().index();
  if (!last_devices_.empty() && last_devices_[rank_] != kNoDevice) return last_devices_[rank_];
  const Gpu* used = context_->last_used();
  return used == nullptr ? kNoDevice : used->index();
}

std::map<GpuExecutor::Devices, GpuExecutor::Operations> GpuExecutor::sort_by_devices(
    std::span<Operation* const> operations, const Devices& own) {
  const Devices all = gather<std::int32_t>(own);
  std::map<Devices, Operations> groups;
  for (std::size_t index = 0; index < operations.size(); ++index) {
    last_devices_.clear();
    for (std::size_t at = index; at < all.size(); at += own.size())
      last_devices_.push_back(all[at]);
    groups[last_devices_].push_back(operations[index]);
  }
  return groups;
}

GpuExecutor::GpuPath& GpuExecutor::path_for(const Devices& devices) {
  if (const auto known = paths_.find(devices); known != paths_.end()) return known->second;
  GpuPath path;
  if (std::ranges::count(devices, kNoDevice) == 0) {
    const std::vector<GpuProfile> profiles =
        exchange_profiles(context_->gpus().open(devices[rank_]));
    path.uses_nccl = context_->find_nccl_obstacle(profiles).empty();
    path.has_kernels = path.uses_nccl && context_->have_kernels(profiles);
  }
  return paths_[devices] = std::move(path);
}

GpuStream* GpuExecutor::stream_on(std::int32_t device) {
  if (device == kNoDevice) return nullptr;
  std::shared_ptr<GpuStream>& stream = streams_[device];
  if (!stream) stream = context_->gpus().open(device).take_stream();
  return stream.get();
}

std::vector<GpuProfile> GpuExecutor::exchange_profiles(Gpu& gpu) {
  std::string own = encode_record(context_->profile_of(gpu));
  const std::vector<std::size_t> sizes = gather<std::size_t>(std::array{own.size()});
  own.resize(std::ranges::max(sizes));
  const std::vector<char> all = gather<char>(own);
  std::vector<GpuProfile> profiles;
  profiles.reserve(sizes.size());
  for (const std::size_t size : sizes) {
    profiles.push_back(decode_record<GpuProfile>({&all[profiles.size() * own.size()], size}));
  }
  return profiles;
}

// Members with the same number in `teams` get one communicator.
std::shared_ptr<Communicator> GpuExecutor::connect(const Gpu& gpu, std::span<const int> teams) {
  const int team = teams[rank_];
  const auto first = std::ranges::find(teams, team) - teams.begin();
  const auto rank = static_cast<int>(std::ranges::count(teams.first(rank_), team));
  const auto size = static_cast<int>(std::ranges::count(teams, team));
  const bool is_needed = size > 1 || teams.size() == 1;
  const std::vector<nccl::UniqueId> ids = gather<nccl::UniqueId>(
      std::array{rank == 0 && is_needed ? context_->make_id(gpu) : nccl::UniqueId()});
  return is_needed ? context_->connect(members_->process_set, gpu, ids[first], rank, size)
                   : nullptr;
}

void GpuExecutor::run_batches(std::span<Operation* const> operations, std::int32_t device,
                              GpuPath& path) {
  GpuStream* stream = stream_on(device);
  for (const Batch& batch : fuse(operations, fusion_threshold_, BatchTrigger::kWorthALaunch)) {
    std::vector<GpuUse*> uses;
    for (const Piece& piece : batch) {
      GpuUse* use = piece.operation->gpu.get();
      if (use != nullptr && (uses.empty() || uses.back() != use)) uses.push_back(use);
    }
    const bool is_staged = !suits_nccl(batch.front(), path);
    Wait wait = to_wait(*batch.back().operation);
    wait.stage = is_staged ? Wait::Stage::kStaged : Wait::Stage::kInNccl;
    context_->launch(members_->process_set, std::move(wait), stream, uses, [&] {
      if (stream == nullptr) return executor_->transfer(batch, executor_->backend());
      if (is_staged) {
        recorder_.record_transfer(batch, [&] { stage_through_host(batch, *stream, *executor_); });
      } else {
        recorder_.through("NCCL").record_transfer(batch, [&] { launch(batch, *stream, path); });
      }
    });
  }
}

bool GpuExecutor::suits_nccl(const Piece& piece, const GpuPath& path) const {
  const Collective kind = piece.operation->description.kind;
  if (!path.uses_nccl) return false;
  if (kind != Collective::kAllreduce && kind != Collective::kReducescatter) return true;
  return NcclCollectives::can_run(executor_->reduction_of(piece), path.has_kernels) &&
         !executor_->scales_beforehand(piece);
}

void GpuExecutor::launch(const Batch& batch, GpuStream& stream, GpuPath& path) {
  if (!path.everybody) path.everybody = connect(stream.gpu(), std::vector<int>(members_->size()));
  const ScopeExit trim([&] { stream.trim_scratch(); });
  const GpuMemory stand_ins = upload_stand_ins(batch, stream);
  if (batch.front().operation->description.op != ReduceOp::kAdasum) {
    NcclCollectives nccl(*path.everybody, stream, path.has_kernels);
    return executor_->transfer(batch, nccl, fusion_threshold_);
  }
  if (!path.within_host && members_->size() > 1) {
    const bool is_one_host = std::ranges::max(members_->hosts) == 0;
    path.within_host = is_one_host ? path.everybody : connect(stream.gpu(), members_->hosts);
  }
  nccl_adasum(*path.everybody, path.within_host.value_or(nullptr).get(), stream, members_->hosts,
              adasum_tensors_of(batch), executor_->reduction_of(batch.front()));
}

// An allgather in which every member gives the same number of items.
template <typename Item>
std::vector<Item> GpuExecutor::gather(std::span<const Item> own) {
  std::vector<Item> all(own.size() * members_->size());
  Partition parts;
  for (int member = 0; member < members_->size(); ++member) parts.add(own.size_bytes());
  executor_->backend().allgather({std::as_bytes(own).data(), own.size_bytes()},
                                 {std::as_writable_bytes(std::span(all)).data(), parts.total()},
                                 parts);
  return all;
}

}  // namespace hvd
