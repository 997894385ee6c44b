#include "one_bit/functions.h"

#include <type_traits>
#include <utility>

#include "arguments.h"
#include "one_bit/kernels.h"

namespace hvd::python {
namespace {

// Converts the item at `index` to the type of the field that it initializes.
class Argument {
 public:
  Argument(PyObject* arguments, Py_ssize_t index) : item_(item_of(arguments, index)) {}

  template <typename Element>
  operator Element*() const {
    return static_cast<Element*>(to_address(item_));
  }

  operator std::size_t() const { return static_cast<std::size_t>(to_integer(item_)); }

  operator double() const {
    const double value = PyFloat_AsDouble(item_);
    if (PyErr_Occurred() != nullptr) throw PythonError{};
    return value;
  }

 private:
  PyObject* item_;
};

template <typename Job, typename Value, Py_ssize_t... kFields>
Reference run(Value (*kernel)(const Job&, std::size_t), PyObject* arguments,
              std::integer_sequence<Py_ssize_t, kFields...> /*fields*/) {
  const std::size_t count = Argument(arguments, 0);
  const Job job{Argument(arguments, 1 + kFields)...};
  if constexpr (std::is_void_v<Value>) {
    without_gil([&] {
      kernel(job, count);
      return true;
    });
    return none();
  } else {
    return own(PyFloat_FromDouble(without_gil([&] { return kernel(job, count); })));
  }
}

// `arguments` are the number of elements, and then kCount fields of the kernel's job.
template <Py_ssize_t kCount>
constexpr std::make_integer_sequence<Py_ssize_t, kCount> kFieldsOfJob;

}  // namespace

Reference one_bit_update_moments(PyObject* arguments) {
  return run(one_bit::update_moments, arguments, kFieldsOfJob<8>);
}

Reference one_bit_pack(PyObject* arguments) {
  return run(one_bit::pack, arguments, kFieldsOfJob<7>);
}

Reference one_bit_combine(PyObject* arguments) {
  return run(one_bit::combine, arguments, kFieldsOfJob<5>);
}

Reference one_bit_track_variance(PyObject* arguments) {
  return run(one_bit::track_variance, arguments, kFieldsOfJob<5>);
}

Reference one_bit_descend(PyObject* arguments) {
  return run(one_bit::descend, arguments, kFieldsOfJob<5>);
}

Reference one_bit_sum_of_squares(PyObject* arguments) {
  const std::size_t count = Argument(arguments, 0);
  const float* values = Argument(arguments, 1);
  const double sum = without_gil([&] { return one_bit::sum_of_squares(values, count); });
  return own(PyFloat_FromDouble(sum));
}

Reference one_bit_use_instruction_set(PyObject* index) {
  const char* name = one_bit::use_instruction_set(static_cast<std::size_t>(to_integer(index)));
  return name == nullptr ? none() : own(PyUnicode_FromString(name));
}

}  // namespace hvd::python
