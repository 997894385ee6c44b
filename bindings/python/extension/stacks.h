// Prints the stacks of all Python threads when the library asks, for `horovodrun --status
// --stacks`.
#pragma once

#include "python.h"

namespace hvd::python {

// Takes a function that returns the stacks as bytes, and a signal that has been given to
// faulthandler.register with descriptor 2, or 0. Call it once in each process.
Reference offer_stacks(PyObject* arguments);

// Must run before the interpreter is finalized. Afterwards none of our threads asks for the GIL.
Reference withdraw_stacks();

}  // namespace hvd::python
