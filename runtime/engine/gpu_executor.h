// Launches the agreed GPU operations of one process set, through NCCL or staged through host
// memory.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <vector>

#include "runtime/engine/executor.h"
#include "runtime/gpu/gpu_context.h"

namespace hvd {

// It uses the set's CPU backend for control messages, so only that backend's driving thread may
// call it.
class GpuExecutor {
 public:
  // All arguments except the recorder must outlive it.
  GpuExecutor(GpuContext& context, Executor& executor, const Membership& members,
              std::size_t fusion_threshold, Recorder recorder);

  // These track the GPU operations that this rank has announced, until they are agreed or refused.
  void note_announced(std::span<Operation* const> operations) { count(operations, 1); }
  void note_settled(std::span<Operation* const> operations) { count(operations, -1); }
  bool has_pending() const { return !pending_by_device_.empty(); }

  // Reserves the next launch for the length of a round. If all members succeed, the launch needs no
  // further agreement.
  bool reserve_launch();
  void cancel_reservation() { reservation_.reset(); }

  // As Executor::run, but the work may still be in the GPU's stream when it returns.
  void run(std::span<Operation* const> operations);
  // Like run(), in a round for which all members have reserved their launch.
  void run_reserved(std::span<Operation* const> operations, std::uint64_t round);

  // Reports that a member has left. If it left during a reserved round, it never launches its part,
  // and if we have launched ours, the job must fail. Any thread may call this method.
  void note_departure(std::uint64_t finished_rounds, const Error& cause);

 private:
  // Each member's device. A rank in join() that has never used one has kNoDevice.
  using Devices = std::vector<std::int32_t>;
  using Operations = std::vector<Operation*>;
  static constexpr std::int32_t kNoDevice = -1;

  // How tensors travel between one combination of the members' devices.
  struct GpuPath {
    bool uses_nccl = false;  // If false, they are staged through host memory.
    bool has_kernels = false;
    // The communicators are created at their first use.
    std::shared_ptr<Communicator> everybody;
    std::optional<std::shared_ptr<Communicator>> within_host;
  };

  void count(std::span<Operation* const> operations, int change);
  std::int32_t device_of(const Operation& operation) const;
  std::map<Devices, Operations> sort_by_devices(std::span<Operation* const> operations,
                                                const Devices& own);
  GpuPath& path_for(const Devices& devices);
  GpuStream* stream_on(std::int32_t device);
  std::vector<GpuProfile> exchange_profiles(Gpu& gpu);
  std::shared_ptr<Communicator> connect(const Gpu& gpu, std::span<const int> teams);

  void run_batches(std::span<Operation* const> operations, std::int32_t device, GpuPath& path);
  bool suits_nccl(const Piece& piece, const GpuPath& path) const;
  void launch(const Batch& batch, GpuStream& stream, GpuPath& path);

  template <typename Item>
  std::vector<Item> gather(std::span<const Item> own);

  GpuContext* context_;
  Executor* executor_;
  const Membership* members_;
  int rank_;  // Our index in the process set.
  std::size_t fusion_threshold_;
  Recorder recorder_;
  std::map<Devices, GpuPath> paths_;
  std::map<std::int32_t, std::shared_ptr<GpuStream>> streams_;  // By device.
  Devices last_devices_;
  std::map<std::int32_t, int> pending_by_device_;
  LaunchOrder::Reservation reservation_;

  std::mutex mutex_;  // Guards the members below.
  std::uint64_t last_reserved_round_ = 0;
  std::uint64_t last_possible_round_ = UINT64_MAX;
  std::optional<Error> departure_;
};

}  // namespace hvd
