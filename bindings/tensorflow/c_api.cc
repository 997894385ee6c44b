#include "c_api.h"

#include <dlfcn.h>

#include <string>

#include "fault.h"

namespace hvd::tf {
namespace {

// Device::ComputeAsync(AsyncOpKernel*, OpKernelContext*, std::function<void()>).
constexpr const char* kProofOfCallbackType =
    "_ZN10tensorflow6Device12ComputeAsyncEPNS_13AsyncOpKernelEPNS_15OpKernelContextESt8functionIFvv"
    "EE";

Api load_api() {
  Api table;
  const char* missing = nullptr;
#define HVD_RESOLVE(member, symbol, result, parameters)                          \
  table.member = reinterpret_cast<decltype(table.member)>(find_symbol(#symbol)); \
  missing = table.member == nullptr ? #symbol : missing;
  HVD_TF_FUNCTIONS(HVD_RESOLVE)
  if (missing != nullptr) throw Fault(kInternal, std::string("its C API lacks ") + missing);
  HVD_TF_OPTIONAL_FUNCTIONS(HVD_RESOLVE)
#undef HVD_RESOLVE
  // Call's constructor assumes that the callback has this type, which the C API does not promise.
  if (find_symbol(kProofOfCallbackType) == nullptr) {
    throw Fault(kInternal, "its kernels do not report their end through libstdc++'s std::function");
  }
  return table;
}

}  // namespace

// Python loads these privately, so their symbols are not in the global scope.
void* find_symbol(const char* name) {
  for (const char* library : {"libtensorflow_framework.so.2", "libtensorflow_cc.so.2"}) {
    void* handle = ::dlopen(library, RTLD_LAZY | RTLD_NOLOAD);
    if (void* symbol = handle == nullptr ? nullptr : ::dlsym(handle, name)) return symbol;
  }
  return ::dlsym(RTLD_DEFAULT, name);
}

Api& api() {
  static Api table = load_api();
  return table;
}

}  // namespace hvd::tf
