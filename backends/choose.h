// Picks the fastest backend that every member of a group can use.
#pragma once

#include <memory>
#include <string>

#include "backends/backend.h"
#include "backends/group.h"

namespace hvd {

struct BackendChoice {
  std::unique_ptr<Backend> backend;
  std::string refusal;  // Why it is not the fastest kind, if so.
};

// Blocks until all members have made the same choice. It is final: a later failure never falls
// back.
BackendChoice choose_backend(const Group& group, bool allow_shared_memory, MergeMessages merge,
                             const InterruptCheck& check);

// For a set of one, which needs no rendezvous.
std::unique_ptr<Backend> make_solo_backend();

}  // namespace hvd
