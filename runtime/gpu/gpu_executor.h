// Turns the agreed GPU operations of one process set into launches: through NCCL, or else staged.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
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

  // As Executor::run, but the work may still be in the GPU's stream when it returns.
  void run(std::span<Operation* const> operations);

 private:
  // Each member's device. A rank in join() that has never used one has kNoDevice.
  using Devices = std::vector<std::int32_t>;
  using Operations = std::vector<Operation*>;
  static constexpr std::int32_t kNoDevice = -1;

  // How the members' tensors travel between those devices.
  struct Route {
    Gpu* gpu = nullptr;
    std::shared_ptr<Communicator> everybody;  // Null if they are staged.
    std::shared_ptr<Communicator> within_host;
    bool has_met_within_host = false;
    bool has_kernels = false;
  };

  std::int32_t device_of(const Operation& operation) const;
  std::map<Devices, Operations> sort_by_devices(std::span<Operation* const> operations,
                                                const Devices& own);
  Route& route_for(const Devices& devices);
  std::vector<GpuProfile> trade_profiles(Gpu& gpu);
  std::shared_ptr<Communicator> connect(Gpu& gpu, std::span<const int> teams);

  void run_batch(const Batch& batch, Route& route);
  bool suits_nccl(const Piece& piece, const Route& route) const;
  void launch(const Batch& batch, Route& route);

  template <typename Item>
  std::vector<Item> gather(std::span<const Item> own);

  GpuContext* context_;
  Executor* executor_;
  const Membership* members_;
  int rank_;  // Within the set.
  std::size_t fusion_threshold_;
  Recorder recorder_;
  std::map<Devices, Route> routes_;
  Devices last_devices_;
};

}  // namespace hvd
