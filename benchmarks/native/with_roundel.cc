// Roundel as a contender, through hvd.h.
#include <hvd.h>

#include <stdexcept>

#include "contender.h"

namespace benchmark {
namespace {

void check(hvd_status status) {
  if (status != HVD_OK) throw std::runtime_error(hvd_last_error());
}

void* use_context(void* context, size_t /*index*/, const int64_t* /*shape*/, int32_t /*ndim*/,
                  size_t /*bytes*/) {
  return context;
}

Place find_place() {
  hvd_layout layout = HVD_LAYOUT_INIT;
  check(hvd_get_layout(&layout));
  return {layout.rank, layout.size};
}

}  // namespace

Place join_job() {
  check(hvd_init(nullptr));
  return find_place();
}

void run(Collective collective, std::span<float> input, std::span<float> output) {
  const int64_t rows = std::ssize(input);
  const hvd_tensor tensor{input.data(), output.data(), &rows, 1, HVD_FLOAT32};
  hvd_options options = HVD_OPTIONS_INIT;
  options.op = HVD_SUM;
  options.allocate = use_context;
  options.allocator_context = output.data();
  switch (collective) {
    case Collective::kAllreduce:
      return check(hvd_allreduce(&tensor, 1, &options, nullptr));
    case Collective::kAllgather:
      return check(hvd_allgather(&tensor, 1, &options, nullptr));
    case Collective::kBroadcast:
      return check(hvd_broadcast(&tensor, 1, 0, &options, nullptr));
    case Collective::kAlltoall:
      return check(hvd_alltoall(&tensor, nullptr, nullptr, &options, nullptr));
    case Collective::kReducescatter:
      return check(hvd_reducescatter(&tensor, 1, &options, nullptr));
    case Collective::kSend: {
      const Place place = find_place();
      const auto call = place.is_sender() ? hvd_send : hvd_recv;
      return check(call(&tensor, place.counterpart(), nullptr, nullptr));
    }
    case Collective::kExchange:
      throw std::runtime_error("only plain TCP has an exchange");
  }
}

float* allocate_shared(std::size_t length) {
  void* memory = nullptr;
  check(hvd_allocate_shared(length * sizeof(float), &memory));
  return static_cast<float*>(memory);
}

void leave_job() { check(hvd_shutdown()); }

}  // namespace benchmark
