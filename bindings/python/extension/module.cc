// Defines horovod._native, the one way from Python to hvd.h. It is compiled against no framework.
#include <hvd.h>

#include <initializer_list>
#include <new>
#include <span>
#include <type_traits>
#include <utility>

#include "checksum.h"
#include "collectives.h"
#include "gpu.h"
#include "life_cycle.h"
#include "one_bit/functions.h"
#include "plain_tensors.h"
#include "python.h"
#include "result.h"
#include "stacks.h"
#include "torch_allocator.h"

namespace hvd::python {
namespace {

// Gives `Function` Python's calling convention, in which errors are a null result.
template <auto Function, typename... Count>
PyObject* entry(PyObject* /*module*/, [[maybe_unused]] PyObject* arguments, Count... count) {
  try {
    if constexpr (std::is_invocable_v<decltype(Function)>) {
      return Function().release();
    } else if constexpr (sizeof...(count) == 0) {
      return Function(arguments).release();
    } else {
      return Function(std::span(reinterpret_cast<PyObject**>(arguments), count...)).release();
    }
  } catch (const PythonError&) {
    return nullptr;
  } catch (const std::bad_alloc&) {
    return PyErr_NoMemory();
  }
}

// METH_FASTCALL passes an array in place of a tuple. Python has had it since 3.7, but the headers
// of the limited API name it only since 3.10.
template <auto Function>
PyMethodDef fast_call(const char* name) {
  constexpr int kFastCall = 0x80;
  const auto function = reinterpret_cast<void (*)()>(entry<Function, Py_ssize_t>);
  return {name, reinterpret_cast<PyCFunction>(function), kFastCall};
}

PyMethodDef methods[] = {
    {"version", entry<version>, METH_NOARGS},
    {"init", entry<init>, METH_VARARGS},
    {"shutdown", entry<shutdown>, METH_NOARGS},
    {"abort", entry<abort_job>, METH_VARARGS},
    {"is_initialized", entry<is_initialized>, METH_NOARGS},
    {"layout", entry<layout>, METH_NOARGS},
    {"host_updates", entry<host_updates>, METH_NOARGS},
    {"report_state", entry<report_state>, METH_VARARGS},
    {"report_step", entry<report_step>, METH_O},
    {"warn_once", entry<warn_once>, METH_VARARGS},
    {"offer_stacks", entry<offer_stacks>, METH_VARARGS},
    {"withdraw_stacks", entry<withdraw_stacks>, METH_NOARGS},
    {"add_process_set", entry<add_process_set>, METH_O},
    {"add_process_set_among", entry<add_process_set_among>, METH_O},
    {"remove_process_set", entry<remove_process_set>, METH_VARARGS},
    {"start_timeline", entry<start_timeline>, METH_VARARGS},
    {"stop_timeline", entry<stop_timeline>, METH_NOARGS},
    {"allreduce", entry<allreduce>, METH_VARARGS},
    {"define_plain_tensors", entry<define_plain_tensors>, METH_VARARGS},
    fast_call<allreduce_plain>("allreduce_plain"),
    {"allreduce_plain_group", entry<allreduce_plain_group>, METH_VARARGS},
    {"allgather", entry<allgather>, METH_VARARGS},
    {"allgather_into", entry<allgather_into>, METH_VARARGS},
    {"broadcast", entry<broadcast>, METH_VARARGS},
    {"barrier", entry<barrier>, METH_VARARGS},
    {"alltoall", entry<alltoall>, METH_VARARGS},
    {"reducescatter", entry<reducescatter>, METH_VARARGS},
    {"join", entry<join>, METH_VARARGS},
    {"send", entry<send>, METH_VARARGS},
    {"recv", entry<recv>, METH_VARARGS},
    {"recv_any", entry<recv_any>, METH_VARARGS},
    {"poll", entry<poll>, METH_O},
    {"wait", entry<wait>, METH_O},
    {"wait_on_stream", entry<wait_on_stream>, METH_O},
    {"wait_for", entry<wait_for>, METH_VARARGS},
    {"find_missing_ranks", entry<find_missing_ranks>, METH_VARARGS},
    {"collect", entry<collect>, METH_O},
    {"release", entry<release>, METH_O},
    {"on_demand", entry<on_demand>, METH_O},
    {"checksum", entry<checksum>, METH_VARARGS},
    {"to_bytes", entry<Result::to_bytes>, METH_O},
    {"allocate_shared", entry<Result::allocate_shared>, METH_VARARGS},
    {"install_torch_allocator", entry<install_torch_allocator>, METH_VARARGS},
    {"share_gradients", entry<share_gradients>, METH_VARARGS},
    {"is_shared_gradient", entry<is_shared_gradient>, METH_O},
    {"gpu_synchronize", entry<gpu_synchronize>, METH_NOARGS},
    {"offer_gpu_memory", entry<offer_gpu_memory>, METH_NOARGS},
    {"serve_gpu_memory", entry<serve_gpu_memory>, METH_O},
    {"withdraw_gpu_memory", entry<withdraw_gpu_memory>, METH_NOARGS},
    {"add_nccl_folder", entry<add_nccl_folder>, METH_VARARGS},
    {"nccl_version", entry<nccl_version>, METH_NOARGS},
    {"one_bit_update_moments", entry<one_bit_update_moments>, METH_VARARGS},
    {"one_bit_pack", entry<one_bit_pack>, METH_VARARGS},
    {"one_bit_combine", entry<one_bit_combine>, METH_VARARGS},
    {"one_bit_track_variance", entry<one_bit_track_variance>, METH_VARARGS},
    {"one_bit_descend", entry<one_bit_descend>, METH_VARARGS},
    {"one_bit_sum_of_squares", entry<one_bit_sum_of_squares>, METH_VARARGS},
    {"one_bit_use_instruction_set", entry<one_bit_use_instruction_set>, METH_O},
    {},
};

PyModuleDef definition = {
    .m_base = PyModuleDef_HEAD_INIT,
    .m_name = "horovod._native",
    .m_size = -1,  // A process is one rank, so the module's state is global.
    .m_methods = methods,
};

Reference create_module() {
  const std::initializer_list<std::pair<const char*, hvd_dtype>> dtypes = {
      {"bool", HVD_BOOL},       {"int8", HVD_INT8},           {"uint8", HVD_UINT8},
      {"int16", HVD_INT16},     {"uint16", HVD_UINT16},       {"int32", HVD_INT32},
      {"uint32", HVD_UINT32},   {"int64", HVD_INT64},         {"uint64", HVD_UINT64},
      {"float16", HVD_FLOAT16}, {"bfloat16", HVD_BFLOAT16},   {"float32", HVD_FLOAT32},
      {"float64", HVD_FLOAT64}, {"complex64", HVD_COMPLEX64}, {"complex128", HVD_COMPLEX128}};
  const Reference codes = own(PyDict_New());
  for (const auto& [name, code] : dtypes) {
    const Reference number = own(PyLong_FromLong(code));
    if (PyDict_SetItemString(codes.get(), name, number.get()) != 0) throw PythonError{};
  }
  Reference module = own(PyModule_Create(&definition));
  if (PyObject_SetAttrString(module.get(), "DTYPES", codes.get()) != 0) throw PythonError{};
  return module;
}

}  // namespace
}  // namespace hvd::python

PyMODINIT_FUNC PyInit__native() {
  return hvd::python::entry<hvd::python::create_module>(nullptr, nullptr);
}
