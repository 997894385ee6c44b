#pragma once

namespace hvd {

// Asks for the shortest time slices for the calling thread, so that a thread that feeds the network
// runs at once while training keeps all cores busy. It gets no more CPU time, but Linux 6.12 and
// later let it preempt others when it wakes. Older kernels ignore the request.
void ask_to_run_promptly();

}  // namespace hvd
