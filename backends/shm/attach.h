// Sets up one shared memory segment for a group whose members are all on one host.
#pragma once

#include <memory>
#include <string>

#include "backends/interface/group.h"
#include "backends/shm/shm_backend.h"

namespace hvd {

struct ShmAttempt {
  std::unique_ptr<ShmBackend> backend;
  std::string refusal;  // Why there is no backend.
};

// Either every member gets a backend, or all get the same reason for the failure.
ShmAttempt attach_shared_memory(const Group& group, Segment::Shape shape,
                                const InterruptCheck& check);

}  // namespace hvd
