// Turns the agreed GPU operations of one process set into launches: through NCCL, or else staged.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <vector>

#include "runtime/executor.h"
#include "runtime/gpu/gpu_context.h"

namespace hvd {

// The set's CPU backend is its control path, so it belongs to that backend's driver.
class GpuExecutor {
 public:
  // All but the recorder must outlive it.
  GpuExecutor(GpuContext& context, Executor& executor, const Membership& members,
              std::size_t fusion_threshold, Recorder recorder);

  // These follow the operations that this rank has announced, and that have no verdict yet.
  void note_announced(std::span<Operation* const> operations) { count(operations, 1); }
  void note_settled(std::span<Operation* const> operations) { count(operations, -1); }
  bool has_pending() const { return !pending_by_device_.empty(); }

  // For the length of a round. If all members succeed, their launch needs no further agreement.
  bool reserve_launch();
  void cancel_reservation() { reservation_.reset(); }

  // As Executor::run, but the work may still be in the GPU's stream when it returns.
  void run(std::span<Operation* const> operations);
  // The same, in a round for which all members have reserved their launch.
  void run_reserved(std::span<Operation* const> operations, std::uint64_t round);

  // A member may leave in the middle of such a round, and then never launches its part. If we have
  // launched ours, only the end of the job can stop it. Any thread may call this one.
  void note_departure(std::uint64_t finished_rounds, const Error& cause);

 private:
  // Each member's device. A rank in join() that has never used one has kNoDevice.
  using Devices = std::vector<std::int32_t>;
  using Operations = std::vector<Operation*>;
  static constexpr std::int32_t kNoDevice = -1;

  // How the members' tensors travel between those devices.
  struct Route {
    bool uses_nccl = false;  // Otherwise they are staged.
    bool has_kernels = false;
    // These are made at their first use.
    std::shared_ptr<Communicator> everybody;
    std::optional<std::shared_ptr<Communicator>> within_host;
  };

  void count(std::span<Operation* const> operations, int change);
  std::int32_t device_of(const Operation& operation) const;
  std::map<Devices, Operations> sort_by_devices(std::span<Operation* const> operations,
                                                const Devices& own);
  Route& route_for(const Devices& devices);
  GpuStream* stream_on(std::int32_t device);
  std::vector<GpuProfile> trade_profiles(Gpu& gpu);
  std::shared_ptr<Communicator> connect(const Gpu& gpu, std::span<const int> teams);

  void run_batches(std::span<Operation* const> operations, std::int32_t device, Route& route);
  bool suits_nccl(const Piece& piece, const Route& route) const;
  void launch(const Batch& batch, GpuStream& stream, Route& route);

  template <typename Item>
  std::vector<Item> gather(std::span<const Item> own);

  GpuContext* context_;
  Executor* executor_;
  const Membership* members_;
  int rank_;  // Within the set.
  std::size_t fusion_threshold_;
  Recorder recorder_;
  std::map<Devices, Route> routes_;
  std::map<std::int32_t, std::shared_ptr<GpuStream>> streams_;  // By device.
  Devices last_devices_;
  std::map<std::int32_t, int> pending_by_device_;
  LaunchOrder::Reservation reservation_;

  std::mutex mutex_;  // For the rest.
  std::uint64_t last_reserved_round_ = 0;
  std::uint64_t last_possible_round_ = UINT64_MAX;
  std::optional<Error> departure_;
};

}  // namespace hvd
