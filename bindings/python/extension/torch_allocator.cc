#include "torch_allocator.h"

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "arguments.h"
#include "gradient_pool.h"

namespace hvd::python {
namespace {

// ---- PyTorch's types, as the C++ ABI lays them out. The extension is built without its headers.

using Deleter = void (*)(void*);

struct DataPtr {
  void* data;
  std::unique_ptr<void, Deleter> context;
  std::int8_t device_type = 0;  // The CPU.
  std::int8_t device_index = -1;
};

struct Allocator {
  void* const* methods;  // The table of virtual functions.
};

using Allocate = DataPtr (*)(Allocator*, std::size_t);
using GetRawDeleter = Deleter (*)(Allocator*);
// The entries that come before the methods: an offset, and the type information.
constexpr std::size_t kTablePrefix = 2;

// What the package has found in PyTorch's libraries and headers.
struct Exports {
  Allocator* (*get_allocator)();
  Allocator* (*get_default_allocator)();
  void (*set_allocator)(Allocator*, std::uint8_t priority);
  int (*current_graph_task)();  // It is -1 outside backward.
  std::size_t method_count;
  std::size_t allocate_index;
  std::size_t raw_deleter_index;
};

// ---- Our allocator is the default one, with two methods replaced.

struct Installed {
  Allocator* fallback;
  Allocate allocate;
  Deleter free;
  int (*current_graph_task)();
  std::vector<void*> table;
  Allocator ours;
};

// It is set once and never freed, since every tensor keeps a pointer to its allocator.
const Installed* installed = nullptr;  // NOLINT(cppcoreguidelines-avoid-non-const-global-variables)

void release(void* memory) {
  if (!GradientPool::instance().give_back(memory)) installed->free(memory);
}

DataPtr allocate(Allocator* /*self*/, std::size_t bytes) {
  constexpr std::size_t kPage = 4096;
  if (bytes >= kPage && installed->current_graph_task() != -1) {
    if (void* memory = GradientPool::instance().take(bytes)) return {memory, {memory, release}};
  }
  return installed->allocate(installed->fallback, bytes);
}

Deleter get_raw_deleter(Allocator* /*self*/) { return release; }

bool install(const Exports& torch) {
  Allocator* fallback = torch.get_default_allocator();
  if (torch.get_allocator() != fallback) return false;
  const auto its_allocate = reinterpret_cast<Allocate>(fallback->methods[torch.allocate_index]);
  const Deleter its_free =
      reinterpret_cast<GetRawDeleter>(fallback->methods[torch.raw_deleter_index])(fallback);

  // The padding takes whatever a larger DataPtr would write.
  struct {
    DataPtr pointer;
    std::byte padding[sizeof(DataPtr)]{};
  } probe{its_allocate(fallback, 1)};
  void* context = probe.pointer.context.release();
  if (context == nullptr || context != probe.pointer.data ||
      probe.pointer.context.get_deleter() != its_free || probe.pointer.device_type != 0 ||
      probe.pointer.device_index != -1) {
    return false;
  }
  its_free(context);

  auto* state = new Installed{fallback, its_allocate, its_free, torch.current_graph_task};
  state->table.assign(fallback->methods - kTablePrefix, fallback->methods + torch.method_count);
  void** methods = state->table.data() + kTablePrefix;
  methods[torch.allocate_index] = reinterpret_cast<void*>(allocate);
  methods[torch.raw_deleter_index] = reinterpret_cast<void*>(get_raw_deleter);
  state->ours.methods = methods;
  installed = state;
  torch.set_allocator(&state->ours, 0);
  return torch.get_allocator() == &state->ours;
}

template <typename Function>
void read_function(PyObject* addresses, Py_ssize_t index, Function*& function) {
  function = reinterpret_cast<Function*>(to_address(item_of(addresses, index)));
}

}  // namespace

Reference install_torch_allocator(PyObject* arguments) {
  Exports torch{};
  PyObject* addresses = nullptr;
  if (PyArg_ParseTuple(arguments, "Onnn:install_torch_allocator", &addresses, &torch.method_count,
                       &torch.allocate_index, &torch.raw_deleter_index) == 0) {
    throw PythonError{};
  }
  read_function(addresses, 0, torch.get_allocator);
  read_function(addresses, 1, torch.get_default_allocator);
  read_function(addresses, 2, torch.set_allocator);
  read_function(addresses, 3, torch.current_graph_task);
  return share(installed != nullptr || install(torch) ? Py_True : Py_False);
}

Reference share_gradients(PyObject* arguments) {
  PyObject* packed_sizes = nullptr;
  Py_ssize_t limit = 0;
  if (PyArg_ParseTuple(arguments, "On:share_gradients", &packed_sizes, &limit) == 0) {
    throw PythonError{};
  }
  const auto sizes = unpack<std::uint64_t>(packed_sizes);
  GradientPool::instance().reset({sizes.begin(), sizes.end()}, limit);
  return none();
}

Reference is_shared_gradient(PyObject* address) {
  return share(GradientPool::instance().owns(to_address(address)) ? Py_True : Py_False);
}

}  // namespace hvd::python
