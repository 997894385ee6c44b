// Moves and reduces untyped bytes between the members of one process set.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

#include "backends/partition.h"
#include "backends/reduce/reduce.h"
#include "backends/rounds.h"
#include "backends/spans.h"
#include "common/error.h"

namespace hvd {

// Three promises hold for every backend:
//  - One thread at a time drives it. Only abort() and rounds().wake() may come from others.
//  - A call that has returned or thrown no longer touches its buffers.
//  - The first error sticks. After it the backend can only be destroyed.
//
// All members make the same calls in the same order, and each call blocks until it is done. The
// output of an allreduce or a broadcast may be its input. Otherwise the two must not overlap.
class Backend {
 public:
  struct Traits {
    std::string_view name;
    // Whether waits honour deadlines, so that a caller can drive and still give up. If not, the
    // only deadline allowed is Deadline::never().
    bool callers_may_drive = false;
    // Whether a background thread can run without taking a core from training.
    bool has_spare_core = true;
    std::size_t max_cargo = 0;
  };

  Backend() = default;
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;
  virtual ~Backend() = default;

  virtual Traits traits() const = 0;
  virtual Rounds& rounds() = 0;

  // An element's result depends on the inputs and the members' layout alone: not on its position,
  // nor on the size of the call. So fusion and timing never change a bit.
  virtual void allreduce(const InputSpans& input, const OutputSpans& output,
                         const Reduction& reduction) = 0;
  // Member r gets the reduction of part r of the input.
  virtual void reducescatter(const InputSpans& input, const Partition& parts,
                             const OutputSpans& output, const Reduction& reduction) = 0;
  // Part r of the output is the input of member r.
  virtual void allgather(const InputSpans& input, const OutputSpans& output,
                         const Partition& parts) = 0;
  // Only the root's input is read.
  virtual void broadcast(const InputSpans& input, const OutputSpans& output, int root) = 0;
  // Part r of the input goes to member r, and part r of the output comes from it.
  virtual void alltoall(const InputSpans& input, const Partition& sent, const OutputSpans& output,
                        const Partition& received) = 0;
  virtual void barrier() = 0;

  // Whether the current driver may burn its core for a moment before it sleeps.
  virtual void allow_spinning(bool /*allowed*/) {}

  // Makes the current wait, and every later one, throw `cause`. A call that finds all of its peers
  // there already has no wait, and may still succeed.
  virtual void abort(const Error& cause) = 0;
};

}  // namespace hvd
