// The module's functions for the 1-bit optimizers. _native.pyi describes their arguments.
#pragma once

#include "python.h"

namespace hvd::python {

Reference one_bit_update_moments(PyObject* arguments);
Reference one_bit_pack(PyObject* arguments);
Reference one_bit_combine(PyObject* arguments);
Reference one_bit_track_variance(PyObject* arguments);
Reference one_bit_descend(PyObject* arguments);
Reference one_bit_sum_of_squares(PyObject* arguments);
Reference one_bit_use_instruction_set(PyObject* index);

}  // namespace hvd::python
