#include "control.h"

#include <utility>

#include "communicator.h"
#include "memory.h"

using namespace simgpu;

namespace {

Stream& stream_for(const void* memory, void* stream) {
  return find_stream(stream, find_allocation(address_of(memory)).device);
}

}  // namespace

void simgpu_set_option(const char* name, int64_t value) {
  enter(__func__, [&] {
    option(name) = value;
    if (std::string_view(name) == "seed") world().random.seed(value);
    world().changed.notify_all();
  });
}

void simgpu_reset() {
  enter(__func__, [] {
    reset_options();
    reset_counters();
    world().violations.clear();
    world().changed.notify_all();
  });
}

void simgpu_raise_nccl_error(const char* text) {
  enter(__func__, [&] {
    for (const auto& [handle, communicator] : live_communicators()) {
      communicator->fail(nccl::Result::kSystemError, text);
    }
  });
}

int64_t simgpu_counter(const char* name) {
  const std::lock_guard lock(world().mutex);
  return counter(name);
}

void simgpu_reset_counters() { enter(__func__, reset_counters); }

int32_t simgpu_violation_count() {
  const std::lock_guard lock(world().mutex);
  return static_cast<int32_t>(world().violations.size());
}

const char* simgpu_violation(int32_t index) {
  const std::lock_guard lock(world().mutex);
  if (index < 0 || std::cmp_greater_equal(index, world().violations.size())) return nullptr;
  return world().violations[index].c_str();
}

void* simgpu_create_stream(int32_t device) {
  void* stream = nullptr;
  enter(__func__, [&] { stream = &create_stream(device, false); });
  return stream;
}

void simgpu_wait_stream(int32_t device, void* stream, void* other) {
  enter(__func__,
        [&] { make_wait(find_stream(stream, device), mark(find_any_stream(other, device))); });
}

void simgpu_synchronize(int32_t device, void* stream) {
  enter(__func__, [&] { synchronize(mark(find_stream(stream, device))); });
}

int32_t simgpu_is_idle(int32_t device, void* stream) {
  bool is_idle = false;
  enter(__func__, [&] { is_idle = find_stream(stream, device).queue.empty(); });
  return is_idle ? 1 : 0;
}

void simgpu_hold(int32_t device, void* stream) {
  enter(__func__, [&] {
    Stream& held = find_stream(stream, device);
    held.is_held = true;
    enqueue(held, [&held] { return !held.is_held; });
  });
}

void simgpu_release(int32_t device, void* stream) {
  enter(__func__, [&] {
    find_stream(stream, device).is_held = false;
    world().changed.notify_all();
  });
}

void* simgpu_allocate(int32_t device, size_t bytes, void* stream) {
  Address address = 0;
  enter(__func__, [&] {
    if (bytes > 0) address = allocate(Owner::kUser, device, bytes, &find_stream(stream, device));
  });
  return reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr)
}

void simgpu_record_stream(void* memory, void* stream) {
  if (memory == nullptr) return;
  enter(__func__, [&] {
    find_allocation(address_of(memory)).recorded_streams.insert(&stream_for(memory, stream));
  });
}

void simgpu_free(void* memory) {
  if (memory == nullptr) return;
  const Address address = address_of(memory);
  enter(__func__, [&] { deallocate(Owner::kUser, address, find_allocation(address).stream); });
}

void simgpu_write(void* to, const void* from, size_t bytes, void* stream) {
  if (bytes == 0) return;
  enter(__func__, [&] { upload(stream_for(to, stream), address_of(to), from, bytes); });
}

void simgpu_read(void* to, const void* from, size_t bytes, void* stream) {
  if (bytes == 0) return;
  enter(__func__, [&] {
    Stream& reader = stream_for(from, stream);
    if (!download(reader, to, address_of(from), bytes)) synchronize(mark(reader));
  });
}

void simgpu_copy(void* to, const void* from, size_t bytes, void* stream) {
  if (bytes == 0) return;
  enter(__func__, [&] { copy(stream_for(to, stream), address_of(to), address_of(from), bytes); });
}
