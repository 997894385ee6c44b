#include "backends/gpu/gpus.h"

#include <dlfcn.h>
#include <fmt/core.h>

#include <algorithm>
#include <fstream>
#include <utility>

#include "common/error.h"
#include "net/interfaces.h"

namespace hvd {

const cuda::Api& Gpus::driver_locked() {
  if (!driver_) {
    driver_ = cuda::Api::load(environment().text("HOROVOD_FORCE_CUDA").value_or("libcuda.so.1"));
  }
  return *driver_;
}

Gpu& Gpus::open(int index) {
  const std::scoped_lock lock(device_mutex_);
  return devices_.try_emplace(index, driver_locked(), index, allocator_).first->second;
}

int Gpus::find_index(const std::byte* memory) {
  const std::scoped_lock lock(device_mutex_);
  const cuda::Api& api = driver_locked();
  int index = 0;
  api.check(api.get_pointer_attribute(&index, cuda::kPointerDeviceIndex, address_of(memory)),
            "find the GPU that holds a tensor");
  return index;
}

void Gpus::set_allocator(std::shared_ptr<const GpuAllocator> allocator) {
  const std::scoped_lock lock(device_mutex_);
  allocator_ = std::move(allocator);
  for (auto& [index, gpu] : devices_) gpu.set_allocator(allocator_);
}

const Gpus::Nccl& Gpus::nccl() {
  const std::scoped_lock lock(nccl_mutex_);
  if (nccl_) return *nccl_;
  const NcclLibrary library = NcclLibrary::find(environment(), nccl_folders_);
  Nccl& found = nccl_.emplace(Nccl{.finding = library.describe()});
  if (!library) return found;
  // NCCL starts threads of its own, so it must never be unloaded.
  ::dlopen(library.path.c_str(), RTLD_NOW | RTLD_NOLOAD | RTLD_NODELETE);
  try {
    found.api = nccl::Api::load(library.handle.get(), library.version);
  } catch (const Error& error) {
    found.finding = fmt::format("{}: {}", found.finding, error.what());
  }
  return found;
}

std::string Gpus::identity_of(const Gpu& gpu) const {
  std::string boot_id;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot_id;
  return fmt::format("{} {}", environment().text("NCCL_HOSTID").value_or(own_host_name() + boot_id),
                     gpu.bus_id());
}

void Gpus::add_nccl_folder(std::string folder) {
  const std::scoped_lock lock(nccl_mutex_);
  if (std::ranges::count(nccl_folders_, folder) == 0) nccl_folders_.push_back(std::move(folder));
}

int Gpus::find_nccl_version() {
  const std::scoped_lock lock(nccl_mutex_);
  if (nccl_) return nccl_->api ? nccl_->api->version : 0;
  return NcclLibrary::find(environment(), nccl_folders_).version;
}

}  // namespace hvd
