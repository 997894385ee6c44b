#include "runtime/gpu/gpu_executor.h"

#include <algorithm>
#include <array>
#include <utility>

#include "backends/gpu/nccl_adasum.h"
#include "backends/gpu/nccl_collectives.h"
#include "common/record.h"
#include "runtime/gpu/staging.h"

namespace hvd {
namespace {

// A batch cannot start before its last input is ready, so a larger one would not overlap backward.
constexpr std::size_t kMaxBatchBytes = std::size_t{32} << 20;
// From here on, two more passes over a tensor cost more than a launch of its own.
constexpr std::size_t kInPlaceBytes = std::size_t{8} << 20;

}  // namespace

GpuExecutor::GpuExecutor(GpuContext& context, Executor& executor, const Membership& members,
                         std::size_t fusion_threshold, Recorder recorder)
    : context_(&context),
      executor_(&executor),
      members_(&members),
      rank_(members.own_index().value()),
      fusion_threshold_(std::min(fusion_threshold, kMaxBatchBytes)),
      recorder_(std::move(recorder)) {}

// One small allreduce settles both the turn, and whether any rank has changed its device.
void GpuExecutor::run(std::span<Operation* const> operations) {
  Devices own;
  for (const Operation* operation : operations) own.push_back(device_of(*operation));
  const bool is_as_before =
      !last_devices_.empty() && std::ranges::count(own, last_devices_[rank_]) == std::ssize(own);
  LaunchOrder::Turn turn(context_->order());
  std::array<std::uint64_t, 2> latest{turn.proposal(), is_as_before ? 0U : 1U};
  const auto bytes = std::as_writable_bytes(std::span(latest));
  executor_->backend().allreduce({bytes.data(), bytes.size()}, {bytes.data(), bytes.size()},
                                 {DataType::kUint64, ReduceOp::kMax});
  turn.await(latest[0]);
  context_->communicators().throw_if_aborted();

  const std::map<Devices, Operations> groups =
      latest[1] == 0
          ? std::map<Devices, Operations>{{last_devices_, {operations.begin(), operations.end()}}}
          : sort_by_devices(operations, own);
  for (const auto& [devices, group] : groups) {
    Route& route = route_for(devices);
    for (const Batch& batch : fuse(group, fusion_threshold_, kInPlaceBytes))
      run_batch(batch, route);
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

GpuExecutor::Route& GpuExecutor::route_for(const Devices& devices) {
  if (const auto known = routes_.find(devices); known != routes_.end()) return known->second;
  Route route{.gpu =
                  devices[rank_] == kNoDevice ? nullptr : &context_->gpus().open(devices[rank_])};
  if (route.gpu != nullptr && std::ranges::count(devices, kNoDevice) == 0) {
    const std::vector<GpuProfile> profiles = trade_profiles(*route.gpu);
    if (context_->find_objection(profiles).empty()) {
      route.has_kernels = context_->have_kernels(profiles);
      route.everybody = connect(*route.gpu, std::vector<int>(devices.size()));
    }
  }
  return routes_[devices] = std::move(route);
}

std::vector<GpuProfile> GpuExecutor::trade_profiles(Gpu& gpu) {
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
std::shared_ptr<Communicator> GpuExecutor::connect(Gpu& gpu, std::span<const int> teams) {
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

void GpuExecutor::run_batch(const Batch& batch, Route& route) {
  if (route.gpu == nullptr) return executor_->transfer(batch, executor_->backend());
  Gpu& gpu = *route.gpu;
  const auto for_each_use = [&](const auto& action) {
    const Operation* previous = nullptr;
    for (const Piece& piece : batch) {
      if (std::exchange(previous, piece.operation) != piece.operation && piece.operation->gpu) {
        action(*piece.operation->gpu);
      }
    }
  };
  const auto mark_done = [&] {
    const GpuEvent done = gpu.record(gpu.stream());
    for_each_use([&](GpuUse& use) { use.set_done(done); });
  };
  for_each_use([](const GpuUse& use) { use.await_input(); });
  try {
    if (suits_nccl(batch.front(), route)) {
      recorder_.through("NCCL").record_transfer(batch, [&] { launch(batch, route); });
    } else {
      recorder_.record_transfer(batch, [&] {
        stage_through_host(batch, gpu, context_->gpus().pinned_memory_of(gpu), *executor_);
      });
    }
  } catch (...) {
    mark_done();  // What was queued still uses the buffers.
    throw;
  }
  mark_done();
}

bool GpuExecutor::suits_nccl(const Piece& piece, const Route& route) const {
  const Collective kind = piece.operation->description.kind;
  if (!route.everybody) return false;
  if (kind != Collective::kAllreduce && kind != Collective::kReducescatter) return true;
  return NcclCollectives::can_run(executor_->reduction_of(piece), route.has_kernels) &&
         !executor_->scales_beforehand(piece);
}

void GpuExecutor::launch(const Batch& batch, Route& route) {
  std::vector<GpuScratch> stand_ins;
  for (const Piece& piece : batch) {
    if (!piece.operation->is_stand_in) continue;
    Buffers& buffers = piece.buffers();
    std::byte* memory = stand_ins.emplace_back(route.gpu->borrow(buffers.bytes)).get();
    route.gpu->upload(memory, buffers.input, buffers.bytes);
    buffers.input = buffers.output = memory;
  }
  if (batch.front().operation->description.op != ReduceOp::kAdasum) {
    NcclCollectives nccl(*route.everybody, route.has_kernels);
    return executor_->transfer(batch, nccl);
  }
  if (!std::exchange(route.has_met_within_host, true) && members_->size() > 1) {
    const bool is_one_host = std::ranges::max(members_->hosts) == 0;
    route.within_host = is_one_host ? route.everybody : connect(*route.gpu, members_->hosts);
  }
  nccl_adasum(*route.everybody, route.within_host.get(), members_->hosts, adasum_tensors_of(batch),
              executor_->reduction_of(batch.front()));
}

// Every member gives as many.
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
