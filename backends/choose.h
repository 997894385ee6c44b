// Picks the fastest backend that every member of a group can use.
#pragma once

#include <memory>
#include <string>

#include "backends/interface/backend.h"
#include "backends/interface/group.h"

namespace hvd {

struct BackendChoice {
  std::unique_ptr<Backend> backend;
  std::string refusal;  // Why a faster backend could not be used, if so.
};

// Blocks until all members have made the same choice. It is final: a later failure never falls
// back.
BackendChoice choose_backend(const Group& group, bool allow_shared_memory, MergeMessages merge,
                             const InterruptCheck& check);

// For a process set with one member, which needs no rendezvous.
std::unique_ptr<Backend> make_solo_backend();

}  // namespace hvd
