// How the ranks of a simulated communicator find each other over TCP. Nothing here needs the lock.
#pragma once

#include <unistd.h>

#include <string>
#include <utility>
#include <vector>

#include "backends/gpu/nccl_api.h"

namespace simgpu {

namespace nccl = hvd::nccl;

class Descriptor {
 public:
  explicit Descriptor(int number = -1) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor() {
    if (number_ >= 0) close(number_);
  }

  int get() const { return number_; }

 private:
  int number_;
};

// A peer has gone, or the wait was cancelled.
struct Disconnected {};

// Starts a thread that introduces the ranks to each other, as NCCL does.
nccl::UniqueId create_unique_id();
bool is_unique_id(const nccl::UniqueId& id);

// Returns a non-blocking socket for each other rank, once all have connected. Gives up when
// `cancel` is readable. Throws a Refusal if the ranks' arguments are inconsistent.
std::vector<Descriptor> connect_ranks(const nccl::UniqueId& id, int rank, int size, int device,
                                      int cancel);

}  // namespace simgpu
