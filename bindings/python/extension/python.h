// C++ helpers for reference counts and the GIL in Python's C API.
#pragma once

#include <Python.h>

#include <memory>

namespace hvd::python {

// Thrown once a Python exception has been set. The module's entry points turn it into NULL.
struct PythonError {};

struct DropReference {
  void operator()(PyObject* object) const { Py_DecRef(object); }
};

// An owned reference. Dropping one needs the GIL, and may run any Python code.
using Reference = std::unique_ptr<PyObject, DropReference>;

// Takes the result of a call that returns a new reference, or NULL with an exception set.
inline Reference own(PyObject* object) {
  if (object == nullptr) throw PythonError{};
  return Reference(object);
}

inline Reference share(PyObject* object) {
  Py_IncRef(object);
  return Reference(object);
}

inline Reference none() { return share(Py_None); }

// Lets other Python threads run during `call`, which must not throw.
//
// This is not a scope guard: while the interpreter exits, taking the GIL back unwinds the stack of
// a daemon thread, which must not start in a destructor. For the same reason, no caller may have a
// Reference on its stack.
template <typename Call>
auto without_gil(Call call) {
  PyThreadState* thread = PyEval_SaveThread();
  const auto result = call();
  PyEval_RestoreThread(thread);
  return result;
}

}  // namespace hvd::python
