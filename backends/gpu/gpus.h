// The CUDA driver, NCCL and the devices of one process. Each is opened at its first use.
#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "backends/gpu/gpu.h"
#include "backends/gpu/nccl_api.h"
#include "common/nccl_library.h"

namespace hvd {

// It outlives a shutdown, since frameworks remember our streams. Any thread may call it.
class Gpus {
 public:
  struct Nccl {
    std::optional<nccl::Api> api;
    std::string finding;  // Its version and path, or why it cannot be used.
  };

  // Without an environment, it reads the process's own when it needs to.
  explicit Gpus(std::optional<Environment> environment = std::nullopt)
      : environment_(std::move(environment)) {}

  // Throws an Error of kind kInvalidArgument that says why there is no such GPU.
  Gpu& open(int index);
  int find_index(const std::byte* memory);
  // For all devices, from now on. With null, memory comes from the driver.
  void set_allocator(std::shared_ptr<const GpuAllocator> allocator);
  const Nccl& nccl();
  // The value by which NCCL tells GPUs apart. Two ranks with the same value cannot share a
  // communicator.
  std::string identity_of(const Gpu& gpu) const;

  void add_nccl_folder(std::string folder);
  // It does not keep NCCL loaded, since a framework that is imported later must get its own copy.
  int find_nccl_version();

  // Returns true only the first time, so that a notice is printed once.
  bool claim_notice() { return !has_given_notice_.exchange(true); }

 private:
  const cuda::Api& driver_locked();
  Environment environment() const { return environment_ ? *environment_ : Environment::current(); }

  const std::optional<Environment> environment_;
  std::atomic<bool> has_given_notice_ = false;

  std::mutex device_mutex_;
  std::optional<cuda::Api> driver_;
  std::map<int, Gpu> devices_;
  std::shared_ptr<const GpuAllocator> allocator_;

  std::mutex nccl_mutex_;
  std::vector<std::string> nccl_folders_;
  std::optional<Nccl> nccl_;
};

}  // namespace hvd
