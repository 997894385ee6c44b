/* The least that a rank can do: join, check one sum, and leave. */
#include <hvd.h>

#include <stdio.h>

static int fail(const char* cause) {
  fprintf(stderr, "%s\n", cause);
  return 1;
}

int main(void) {
  hvd_layout layout = HVD_LAYOUT_INIT;
  if (hvd_init(NULL) != HVD_OK || hvd_get_layout(&layout) != HVD_OK) return fail(hvd_last_error());

  int64_t value = layout.rank + 1;
  const hvd_tensor tensor = {.input = &value, .output = &value, .dtype = HVD_INT64};
  hvd_options options = HVD_OPTIONS_INIT;
  options.op = HVD_SUM;
  if (hvd_allreduce(&tensor, 1, &options, NULL) != HVD_OK) return fail(hvd_last_error());
  return value == (int64_t)layout.size * (layout.size + 1) / 2 ? 0 : fail("the sum is wrong");
}
