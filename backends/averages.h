// Reductions over a backend, in which the sum of an average does not overflow on the way.
#pragma once

#include <string_view>

#include "backends/backend.h"

namespace hvd {

// As the backend's own methods, which sum in the tensor's type. An average of integers travels in a
// wider type. Between hosts, the few float16 elements whose sum may overflow travel a second time,
// as float32. Every other reduction goes straight to the backend.
void allreduce(Backend& backend, const InputSpans& input, const OutputSpans& output,
               const Reduction& reduction);
void reducescatter(Backend& backend, int rank, const InputSpans& input, const Partition& parts,
                   const OutputSpans& output, const Reduction& reduction);

// Whether allreduce() might give another result than the backend's own, which is `result`.
bool may_have_overflowed(const Backend& backend, std::string_view result,
                         const Reduction& reduction);

}  // namespace hvd
