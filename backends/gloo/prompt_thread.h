// Lets a thread that feeds the network get its core at once, though training keeps all cores busy.
#pragma once

namespace hvd {

// Asks for the shortest time slices, once for the calling thread. It gets no more CPU time by that,
// but Linux 6.12 and later let it preempt others when it wakes. Older kernels ignore the request.
void ask_to_run_promptly();

}  // namespace hvd
