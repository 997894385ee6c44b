// The interface of a CPU backend, which moves and reduces host memory between the members of one
// process set, and runs their negotiation rounds.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

#include "backends/collectives.h"
#include "backends/rounds.h"
#include "common/error.h"

namespace hvd {

// Three promises hold for every backend:
//  - One thread at a time drives it. Only abort() and rounds().wake() may come from others.
//  - A call that has returned or thrown no longer touches its buffers.
//  - The first error sticks. After it the backend can only be destroyed.
//
// Each call blocks until it is done. An element of a reduction depends on the inputs and the
// members' layout alone: not on its position, nor on the size of the call. So fusion and timing
// never change a bit.
class Backend : public Collectives {
 public:
  struct Traits {
    std::string_view name;
    // Whether waits honour deadlines, so that a user's thread can drive the backend and still time
    // out. If not, the only deadline allowed is Deadline::never().
    bool callers_may_drive = false;
    // Whether a background thread can run without taking a core from training.
    bool has_spare_core = true;
    bool is_within_host = false;
    std::size_t max_cargo = 0;
  };

  virtual Traits traits() const = 0;
  virtual Rounds& rounds() = 0;

  virtual void barrier() = 0;

  // Sets whether the driving thread may spin for a moment before it sleeps.
  virtual void allow_spinning(bool /*allowed*/) {}

  // Makes the current wait, and every later one, throw `cause`. A call whose peers have all arrived
  // does not wait, and may still succeed.
  virtual void abort(const Error& cause) = 0;
};

}  // namespace hvd
