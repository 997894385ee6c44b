/* One rank of an allgather whose memory is managed through the library's stream, as hvd.h allows.
 * The simulated GPU ends it at any access that is out of order. */
#include <hvd.h>
#include <stdio.h>

#include "double/control.h"

static void* result;

static void* allocate(void* device, size_t index, const int64_t* shape, int32_t ndim,
                      size_t bytes) {
  (void)index, (void)shape, (void)ndim;
  return hvd_gpu_allocate(*(int32_t*)device, bytes, &result) == HVD_OK ? result : NULL;
}

int main(void) {
  hvd_layout layout = HVD_LAYOUT_INIT;
  if (hvd_init(NULL) != HVD_OK || hvd_get_layout(&layout) != HVD_OK) return 1;
  int32_t device = layout.rank;
  int32_t values[2] = {10 + layout.rank, 0};
  void* input = simgpu_allocate(device, sizeof(*values), NULL);
  simgpu_write(input, values, sizeof(*values), NULL);

  const int64_t rows = 1;
  const hvd_tensor tensor = {input, NULL, &rows, 1, HVD_INT32, HVD_DEVICE_CUDA, device, NULL};
  hvd_options options = HVD_OPTIONS_INIT;
  options.allocate = allocate;
  options.allocator_context = &device;
  void* stream = NULL;
  if (hvd_allgather(&tensor, 1, &options, NULL) != HVD_OK) return 1;
  if (hvd_gpu_get_stream(device, &stream) != HVD_OK) return 1;
  void* kept = simgpu_allocate(device, sizeof(values), stream);
  if (hvd_gpu_release(device, result, kept, sizeof(values), stream) != HVD_OK) return 1;
  simgpu_read(values, kept, sizeof(values), stream);
  printf("gathered %d %d\n", values[0], values[1]);
  return hvd_shutdown();
}
