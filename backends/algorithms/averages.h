// Allreduce and reducescatter on a backend, in which the sum of an average cannot overflow.
#pragma once

#include <string_view>

#include "backends/interface/backend.h"

namespace hvd {

// Like the backend's own methods, which sum in the tensor's type. But an average of integers is
// sent in a wider type, and between hosts the few float16 elements whose sum may overflow are sent
// again as float32. Every other reduction goes straight to the backend.
void allreduce(Backend& backend, const InputSpans& input, const OutputSpans& output,
               const Reduction& reduction);
void reducescatter(Backend& backend, int rank, const InputSpans& input, const Partition& parts,
                   const OutputSpans& output, const Reduction& reduction);

// Whether allreduce() might give another result than the backend's own, which is `result`.
bool may_have_overflowed(const Backend& backend, std::string_view result,
                         const Reduction& reduction);

}  // namespace hvd
