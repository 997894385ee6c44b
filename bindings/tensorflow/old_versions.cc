#include "old_versions.h"

#include <dlfcn.h>
#include <link.h>

#include <array>
#include <cstddef>
#include <cstring>
#include <memory>
#include <string>
#include <utility>

#include "fault.h"

namespace hvd::tf {
namespace {

// The vtable of tensorflow::AsyncOpKernel, which is the same in all five releases.
struct Kernel;
struct VirtualFunctions {
  void (*destroy)(Kernel*);
  void (*destroy_and_free)(Kernel*);
  void* compute;
  std::array<void*, 4> inherited;  // AsAsync, IsExpensive, const_tensor and TraceString.
  // A std::function that is passed by value arrives as its address.
  void (*compute_async)(Kernel*, Context*, TF_AsyncOpKernelDoneCallback*);
};
struct Vtable {
  std::ptrdiff_t offset_to_top;
  const void* type_info;
  VirtualFunctions functions;
};

// A subclass of tensorflow::AsyncOpKernel.
struct Kernel {
  const VirtualFunctions* functions;
  std::array<std::byte, 1024> base_members;  // They take 232 bytes in the published builds.
  const AsyncKernel* kind;
  void* state;
};

// tensorflow::kernel_factory::OpKernelFactory has these two virtual functions, in this order.
class Factory {
 public:
  explicit Factory(AsyncKernel kind) : kind_(std::move(kind)) {}
  virtual Kernel* create(Construction* construction);
  virtual ~Factory() = default;

 private:
  AsyncKernel kind_;
};

// tensorflow::KernelDefBuilder.
struct Builder {
  void* definition;
};

struct Abi {
  Vtable vtable{};
  void (*construct_kernel)(Kernel*, Construction*) = nullptr;
  void (*destroy_kernel)(Kernel*) = nullptr;
  void (*construct_builder)(Builder*, const char*) = nullptr;
  void (*set_device)(Builder*, const char*) = nullptr;
  void (*keep_on_host)(Builder*, const char*) = nullptr;
  const void* (*build)(Builder*) = nullptr;
  // OpKernelRegistrar::InitInternal. The two words are a string_view, of Abseil or of libstdc++.
  void (*add)(void* registrar, const void* definition, std::uintptr_t, std::uintptr_t,
              std::unique_ptr<Factory>) = nullptr;
  bool has_length_first = false;
  std::size_t params_offset = 0;  // Of OpKernelContext::params_.
  std::size_t frame_offset = 0;   // Of OpKernelContext::Params::frame_iter.
};

Abi abi;

Kernel* Factory::create(Construction* construction) {
  auto* kernel = new Kernel{};
  abi.construct_kernel(kernel, construction);
  kernel->functions = &abi.vtable.functions;
  kernel->kind = &kind_;
  kernel->state = kind_.create(construction);
  return kernel;
}

void destroy(Kernel* kernel) {
  kernel->kind->destroy(kernel->state);
  abi.destroy_kernel(kernel);
}

void* require(const char* symbol) {
  if (void* address = find_symbol(symbol)) return address;
  throw Fault(kInternal, std::string("this build does not export ") + symbol);
}

template <typename Function>
void resolve(Function& function, const char* symbol) {
  function = reinterpret_cast<Function>(require(symbol));
}

Vtable derive_vtable() {
  const auto* base = static_cast<const Vtable*>(require("_ZTVN10tensorflow13AsyncOpKernelE"));
  Dl_info library{};
  ElfW(Sym)* symbol = nullptr;
  ::dladdr1(base, &library, reinterpret_cast<void**>(&symbol), RTLD_DL_SYMENT);
  if (symbol == nullptr || symbol->st_size != sizeof(Vtable) ||
      base->functions.compute !=
          require("_ZN10tensorflow13AsyncOpKernel7ComputeEPNS_15OpKernelContextE")) {
    throw Fault(kInternal, "its class AsyncOpKernel differs from that of the published release");
  }
  Vtable vtable = *base;
  vtable.functions.destroy = destroy;
  vtable.functions.destroy_and_free = [](Kernel* kernel) {
    destroy(kernel);
    delete kernel;
  };
  vtable.functions.compute_async = [](Kernel* kernel, Context* context,
                                      TF_AsyncOpKernelDoneCallback* done) {
    kernel->kind->compute(kernel->state, context, done);
  };
  return vtable;
}

// The function's mangled name depends on which library's string_view the build uses.
void resolve_registrar() {
  const auto find = [](const std::string& view, const std::string& factory) {
    const std::string name =
        "_ZN10tensorflow14kernel_factory17OpKernelRegistrar12InitInternalEPKNS_9KernelDefE" + view +
        "St10unique_ptrINS0_15OpKernelFactoryESt14default_deleteI" + factory + "EE";
    abi.add = reinterpret_cast<decltype(abi.add)>(find_symbol(name.c_str()));
    return abi.add != nullptr;
  };
  abi.has_length_first = find("St17basic_string_viewIcSt11char_traitsIcEE", "SA_");
  if (abi.has_length_first) return;
  for (const std::string release : {"20210324", "20211102", "20220623"}) {
    if (find("N4absl12lts_" + release + "11string_viewE", "S9_")) return;
  }
  throw Fault(kInternal, "this build exports no OpKernelRegistrar that we know");
}

// The offsets that we pass come from the headers in the wheels.
template <typename Member>
Member& member_at(void* object, std::size_t offset) {
  return *reinterpret_cast<Member*>(static_cast<std::byte*>(object) + offset);
}

// TF_GetFrameId and TF_GetIterId came with 2.11.
void replace_loop_functions(int minor_version) {
  // A std::string comes before the frame. It is one pointer in the wheels of 2.8, but not in most
  // builds from source.
  const bool has_old_strings =
      find_symbol("_ZNK10tensorflow8OpKernel11TraceStringERKNS_15OpKernelContextEb") != nullptr;
  abi.params_offset = minor_version < 10 ? 16 : 40;
  abi.frame_offset = (minor_version < 10 ? 176 : 192) + (has_old_strings ? 8 : 32);
  api().frame_of = [](Context* context) {
    return member_at<std::uint64_t>(member_at<void*>(context, abi.params_offset), abi.frame_offset);
  };
  api().iteration_of = [](Context* context) {
    return member_at<std::int64_t>(member_at<void*>(context, abi.params_offset),
                                   abi.frame_offset + sizeof(std::uint64_t));
  };
}

// Before 2.10, these two refuse every index but 0. A shape's handle is one pointer.
void replace_shape_functions() {
  static constexpr std::size_t kInputs = 48;    // Of InferenceContext::inputs_, a std::vector.
  static constexpr std::size_t kOutputs = 136;  // Of InferenceContext::outputs_.
  api().input_shape = [](Inference* inference, int index, TF_ShapeHandle* shape, TF_Status*) {
    member_at<void*>(shape, 0) = member_at<void**>(inference, kInputs)[index];
  };
  api().set_output_shape = [](Inference* inference, int index, TF_ShapeHandle* shape, TF_Status*) {
    member_at<void**>(inference, kOutputs)[index] = member_at<void*>(shape, 0);
  };
}

}  // namespace

void load_old_abi(int minor_version) {
  if (minor_version < 8 || minor_version > 12) {
    throw Fault(kInternal, "its C API lacks TF_NewAsyncKernelBuilder");
  }
  abi.vtable = derive_vtable();
  resolve(abi.construct_kernel, "_ZN10tensorflow8OpKernelC2EPNS_20OpKernelConstructionE");
  resolve(abi.destroy_kernel, "_ZN10tensorflow8OpKernelD2Ev");
  resolve(abi.construct_builder, "_ZN10tensorflow16KernelDefBuilderC1EPKc");
  resolve(abi.set_device, "_ZN10tensorflow16KernelDefBuilder6DeviceEPKc");
  resolve(abi.keep_on_host, "_ZN10tensorflow16KernelDefBuilder10HostMemoryEPKc");
  resolve(abi.build, "_ZN10tensorflow16KernelDefBuilder5BuildEv");
  resolve_registrar();
  if (minor_version < 11) replace_loop_functions(minor_version);
  if (minor_version < 10) replace_shape_functions();
}

void register_through_old_abi(const AsyncKernel& kernel) {
  Builder builder{};  // Build() leaves it with nothing to destroy.
  abi.construct_builder(&builder, kernel.op_type);
  abi.set_device(&builder, kernel.device);
  for (const char* argument : kernel.on_host) abi.keep_on_host(&builder, argument);
  std::array name{reinterpret_cast<std::uintptr_t>(kernel.op_type), std::strlen(kernel.op_type)};
  if (abi.has_length_first) std::swap(name[0], name[1]);
  std::byte registrar{};  // It has no members.
  abi.add(&registrar, abi.build(&builder), name[0], name[1], std::make_unique<Factory>(kernel));
}

}  // namespace hvd::tf
