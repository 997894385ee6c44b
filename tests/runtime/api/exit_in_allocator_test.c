/* A program that calls exit() in the middle of an operation ends, with the status that it gave. */
#include <hvd.h>

#include <stdlib.h>

static void* leave(void* context, size_t index, const int64_t* shape, int32_t ndim, size_t bytes) {
  (void)context, (void)index, (void)shape, (void)ndim, (void)bytes;
  exit(0); /* NOLINT(concurrency-mt-unsafe) */
}

int main(void) {
  const int64_t rows = 1;
  const char byte = 0;
  const hvd_tensor tensor = {.input = &byte, .shape = &rows, .ndim = 1, .dtype = HVD_INT8};
  hvd_options options = HVD_OPTIONS_INIT;
  options.allocate = leave;
  if (hvd_init(NULL) == HVD_OK) hvd_allgather(&tensor, 1, &options, NULL);
  return 1;
}
