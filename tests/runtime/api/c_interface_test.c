/* Uses hvd.h as a C99 program does: alone, or as any number of ranks under horovodrun. */
#define _POSIX_C_SOURCE 200809L /* NOLINT(readability-identifier-naming) */

#include <hvd.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

enum { kMaxRanks = 8 };

static int rank;
static int size;

static void check(int holds, const char* condition, int line) {
  if (holds) return;
  fprintf(stderr, "line %d: %s is false; last error: %s\n", line, condition, hvd_last_error());
  _exit(1);
}

#define CHECK(condition) check(condition, #condition, __LINE__)
#define CHECK_FAILS(call, status, words) \
  CHECK((call) == (status) && strstr(hvd_last_error(), words) != NULL)
#define CHECK_INVALID(call, words) CHECK_FAILS(call, HVD_ERROR_INVALID_ARGUMENT, words)

static hvd_tensor vector_of(const int32_t* input, int32_t* output, const int64_t* rows) {
  const hvd_tensor tensor = {
      .input = input, .output = output, .shape = rows, .ndim = 1, .dtype = HVD_INT32};
  return tensor;
}

static void* allocate(void* context, size_t index, const int64_t* shape, int32_t ndim,
                      size_t bytes) {
  CHECK(index == 0 && ndim == 1 && bytes == (size_t)shape[0] * sizeof(int32_t));
  return *(void**)context = malloc(bytes);
}

static void nothing_works_outside_a_job(void) {
  hvd_layout layout = HVD_LAYOUT_INIT;
  CHECK(!hvd_is_initialized());
  CHECK_FAILS(hvd_get_layout(&layout), HVD_ERROR_NOT_INITIALIZED, "has not been initialized");
  CHECK_FAILS(hvd_barrier(NULL, NULL), HVD_ERROR_NOT_INITIALIZED, "has not been initialized");
  CHECK(hvd_shutdown() == HVD_OK);
}

static void join(void) {
  hvd_layout layout = HVD_LAYOUT_INIT;
  CHECK(hvd_init(NULL) == HVD_OK && hvd_init(NULL) == HVD_OK && hvd_is_initialized());
  CHECK(hvd_get_layout(&layout) == HVD_OK && layout.size <= kMaxRanks);
  rank = layout.rank;
  size = layout.size;
  CHECK(layout.local_rank == rank && layout.cross_size == 1 && layout.is_homogeneous);
}

static void a_group_is_reduced_and_its_request_then_goes_stale(void) {
  const int64_t one = 1;
  int32_t in_place = rank + 1;
  const double scalar = rank;
  double scaled = -1;
  const hvd_tensor group[] = {vector_of(&in_place, &in_place, &one),
                              {.input = &scalar, .output = &scaled, .dtype = HVD_FLOAT64}};
  hvd_options options = HVD_OPTIONS_INIT;
  options.op = HVD_MAX;
  options.postscale = 2;
  hvd_request request = 0;
  int finished = 0;
  CHECK(hvd_allreduce(group, 2, &options, &request) == HVD_OK && request != 0);
  while (!finished) CHECK(hvd_poll(request, &finished) == HVD_OK);
  CHECK(hvd_wait(request, 0) == HVD_OK && in_place == 2 * size && scaled == 2 * (size - 1));
  CHECK_INVALID(hvd_wait(request, 0), "stale");
  CHECK_INVALID(hvd_poll(request, &finished), "stale");
}

static void each_rank_sends_as_many_rows_as_the_receiver_has_rank(void) {
  int64_t rows = 0;
  int64_t send_rows[kMaxRanks];
  int64_t received_rows[kMaxRanks];
  int32_t input[kMaxRanks * kMaxRanks];
  int32_t* result = NULL;
  for (int to = 0; to < size; ++to) {
    send_rows[to] = to;
    for (int row = 0; row < to; ++row) input[rows++] = 10 * rank + to;
  }
  const hvd_tensor tensor = vector_of(input, NULL, &rows);
  hvd_options options = HVD_OPTIONS_INIT;
  options.allocate = allocate;
  options.allocator_context = (void*)&result;
  CHECK(hvd_alltoall(&tensor, send_rows, received_rows, &options, NULL) == HVD_OK);
  for (int from = 0; from < size; ++from) CHECK(received_rows[from] == rank);
  for (int row = 0; row < size * rank; ++row) CHECK(result[row] == 10 * (row / rank) + rank);
  free(result);

  ++send_rows[0];
  CHECK_INVALID(hvd_alltoall(&tensor, send_rows, NULL, &options, NULL), "Sum of splits entries");
  send_rows[0] = -1;
  CHECK_INVALID(hvd_alltoall(&tensor, send_rows, NULL, &options, NULL), "negative");
  rows = size + 1;
  if (size > 1) CHECK_INVALID(hvd_alltoall(&tensor, NULL, NULL, &options, NULL), "even multiple");
}

static void a_group_is_gathered_into_memory_from_malloc(void) {
  const int64_t rows[] = {rank, 1};
  const int32_t values[kMaxRanks] = {rank, rank, rank};
  const hvd_tensor group[] = {vector_of(values, NULL, rows), vector_of(values, NULL, rows + 1)};
  hvd_allocation results[2] = {{NULL, 0}, {NULL, 0}};
  hvd_options options = HVD_OPTIONS_INIT;
  options.allocate = hvd_allocate_with_malloc;
  options.allocator_context = results;
  CHECK(hvd_allgather(group, 2, &options, NULL) == HVD_OK);
  CHECK(results[0].rows == size * (size - 1) / 2 && results[1].rows == size);
  for (int from = 0; from < size; ++from) CHECK(((int32_t*)results[1].memory)[from] == from);
  free(results[0].memory);
  free(results[1].memory);
  CHECK(hvd_allocate_with_malloc(NULL, 0, rows, 1, 4) == NULL);
}

static void bad_tensors_are_refused(void) {
  int32_t data[4] = {0};
  const int64_t shape[] = {2, INT64_MAX, -1};
  const hvd_tensor good = vector_of(data, data, shape);
  hvd_tensor bad = good;
  CHECK_INVALID(hvd_allreduce(NULL, 1, NULL, NULL), "no tensor");
  CHECK_INVALID(hvd_allreduce(&good, 0, NULL, NULL), "no tensor");
  if (rank < 2) CHECK_INVALID(hvd_reducescatter(&good, 1, NULL, NULL), "overlaps");
  bad.ndim = 2;
  CHECK_INVALID(hvd_allreduce(&bad, 1, NULL, NULL), "too large");
  bad.ndim = 3;
  CHECK_INVALID(hvd_allreduce(&bad, 1, NULL, NULL), "negative");
  bad.ndim = HVD_MAX_DIMENSIONS + 1;
  CHECK_INVALID(hvd_allreduce(&bad, 1, NULL, NULL), "dimensions");
  bad.ndim = 0;
  CHECK_INVALID(hvd_reducescatter(&bad, 1, NULL, NULL), "does not support scalar inputs");
  bad.dtype = 15;
  CHECK_INVALID(hvd_allreduce(&bad, 1, NULL, NULL), "no data type");
  bad.device_type = 9;
  CHECK_INVALID(hvd_allreduce(&bad, 1, NULL, NULL), "device type 9");
  bad = vector_of(data, data + 1, shape);
  CHECK_INVALID(hvd_allreduce(&bad, 1, NULL, NULL), "overlaps");
  bad = vector_of(NULL, data, shape);
  CHECK_INVALID(hvd_allreduce(&bad, 1, NULL, NULL), "input is NULL");
  bad = vector_of(data, NULL, shape);
  CHECK_INVALID(hvd_allreduce(&bad, 1, NULL, NULL), "output is NULL");
  bad = vector_of(data, data, NULL);
  CHECK_INVALID(hvd_allreduce(&bad, 1, NULL, NULL), "shape is NULL");
}

static void bad_options_are_refused(void) {
  static char long_name[HVD_MAX_NAME_BYTES + 2];
  int32_t data = 0;
  const hvd_tensor good = {.input = &data, .output = &data, .dtype = HVD_INT32};
  hvd_options options = HVD_OPTIONS_INIT;
  options.name = "weights";
  CHECK_INVALID(hvd_broadcast(&good, 1, size, &options, NULL), "of 'weights'");
  CHECK_INVALID(hvd_broadcast(&good, 1, -1, NULL, NULL), "invalid root rank");
  CHECK_INVALID(hvd_allgather(&good, 1, NULL, NULL), "no allocator");
  options.op = 6;
  CHECK_INVALID(hvd_allreduce(&good, 1, &options, NULL), "reduction 6");
  options.prescale = NAN;
  CHECK_INVALID(hvd_allreduce(&good, 1, &options, NULL), "finite");
  options.flags = 10;
  CHECK_INVALID(hvd_barrier(&options, NULL), "flags");
  options.name = memset(long_name, 'n', HVD_MAX_NAME_BYTES + 1);
  CHECK_INVALID(hvd_barrier(&options, NULL), "more than 65536 bytes");
  options.struct_size = 0;
  CHECK_INVALID(hvd_barrier(&options, NULL), "struct_size");
  CHECK_INVALID(hvd_get_layout(NULL), "NULL");
}

static void null_pointers_and_unknown_values_are_refused(void) {
  hvd_init_options init = HVD_INIT_OPTIONS_INIT;
  const hvd_communicator lame = {.rank = 0, .size = 2};
  hvd_request request = 7;
  hvd_process_set set = 0;
  int32_t number = 0;
  int finished = 0;
  init.rank_count = 1;
  CHECK_INVALID(hvd_init(&init), "ranks is NULL");
  init.rank_count = 0;
  init.communicator = &lame;
  CHECK_INVALID(hvd_init(&init), "broadcast is NULL");
  CHECK_INVALID(hvd_get_host_updates(NULL), "changes is NULL");
  CHECK_INVALID(hvd_report_state(0), "the event must be");
  CHECK_INVALID(hvd_warn_once("topic", NULL), "text is NULL");
  CHECK_INVALID(hvd_add_process_set(NULL, 1, &set), "ranks is NULL");
  CHECK_INVALID(hvd_add_process_set(&number, 1, NULL), "set is NULL");
  CHECK_INVALID(hvd_add_process_set(&number, SIZE_MAX, &set), "at most");
  CHECK_INVALID(hvd_add_process_set_among(NULL, 1, &set), "ranks is NULL");
  CHECK_INVALID(hvd_abort(NULL), "cause is NULL");
  CHECK_INVALID(hvd_find_missing_ranks(1, NULL, 0, NULL), "count is NULL");
  CHECK_INVALID(hvd_recv_any(NULL, NULL, NULL, NULL), "no tensor");
  CHECK_INVALID(hvd_remove_process_set(-1), "does not exist");
  CHECK_INVALID(hvd_get_place_in_set(0, NULL, &number), "position is NULL");
  CHECK_INVALID(hvd_get_place_in_set(0, &number, NULL), "size is NULL");
  CHECK_INVALID(hvd_start_timeline(NULL, 0), "path is NULL");
  CHECK_INVALID(hvd_gpu_get_stream(0, NULL), "stream is NULL");
  CHECK_INVALID(hvd_gpu_find_device(NULL, &number), "memory is NULL");
  CHECK_INVALID(hvd_gpu_find_device(&number, NULL), "device is NULL");
  CHECK_INVALID(hvd_gpu_copy(0, NULL, &number, 1), "to is NULL");
  CHECK_INVALID(hvd_gpu_copy(0, &number, NULL, 1), "from is NULL");
  CHECK_INVALID(hvd_gpu_allocate(0, 1, NULL), "memory is NULL");
  CHECK_INVALID(hvd_gpu_release(0, &number, NULL, 1, NULL), "to is NULL");
  CHECK_INVALID(hvd_gpu_set_allocator(&(hvd_gpu_allocator){NULL, NULL, NULL}), "is NULL");
  CHECK_INVALID(hvd_gpu_await_all_streams(-1, NULL), "GPU");
  CHECK_INVALID(hvd_add_nccl_folder(NULL), "folder is NULL");
  CHECK_INVALID(hvd_allgather(NULL, 1, NULL, NULL), "no tensor");
  CHECK_INVALID(hvd_broadcast(NULL, 1, 0, NULL, NULL), "no tensor");
  CHECK_INVALID(hvd_alltoall(NULL, NULL, NULL, NULL, NULL), "no tensor");
  CHECK_INVALID(hvd_reducescatter(NULL, 1, NULL, NULL), "no tensor");
  CHECK_INVALID(hvd_send(NULL, 0, NULL, NULL), "no tensor");
  CHECK_INVALID(hvd_recv(NULL, 0, NULL, &request), "no tensor");
  CHECK(request == 0);
  CHECK_INVALID(hvd_wait(0, -1), "stale");
  CHECK_INVALID(hvd_poll(UINT64_MAX, &finished), "stale");
  CHECK_INVALID(hvd_poll(1, NULL), "finished is NULL");
}

/* A struct may grow, but programs that are built already pass these sizes for ever. */
static void structs_of_their_first_sizes_work(void) {
  hvd_init_options init = HVD_INIT_OPTIONS_INIT;
  hvd_options options = HVD_OPTIONS_INIT;
  hvd_layout* layout = malloc(40); /* On the heap, where a sanitizer sees an overrun. */
  init.struct_size = 56;
  options.struct_size = 88;
  layout->struct_size = 40;
  CHECK(hvd_init(&init) == HVD_OK && hvd_barrier(&options, NULL) == HVD_OK);
  CHECK(hvd_get_layout(layout) == HVD_OK && layout->size == size && layout->struct_size == 40);
  free(layout);
}

static void a_set_a_message_and_a_join_work_from_c(void) {
  const int64_t one = 1;
  const int32_t last = size - 1;
  int32_t value = rank;
  const int32_t own = rank;
  int32_t sender = -1;
  int32_t last_to_join = -1;
  const hvd_tensor tensor = vector_of(&value, &value, &one);
  hvd_options options = HVD_OPTIONS_INIT;
  CHECK(hvd_send(&tensor, (rank + 1) % size, NULL, NULL) == HVD_OK);
  CHECK(hvd_recv(&tensor, (rank + last) % size, NULL, NULL) == HVD_OK);
  CHECK(value == (rank + last) % size);
  CHECK_INVALID(hvd_send(&tensor, size, NULL, NULL), "invalid peer rank");
  CHECK(hvd_join(&last_to_join, NULL, NULL) == HVD_OK && last_to_join >= 0 && last_to_join < size);
  if (size == 1) return;

  value = rank;
  CHECK(hvd_send(&tensor, (rank + 1) % size, NULL, NULL) == HVD_OK);
  CHECK(hvd_recv_any(&tensor, &sender, NULL, NULL) == HVD_OK);
  CHECK(sender == (rank + last) % size && value == sender);
  CHECK(hvd_add_process_set_among(&own, 1, &options.process_set) == HVD_OK);
  CHECK(hvd_barrier(&options, NULL) == HVD_OK);
  CHECK_INVALID(hvd_recv_any(&tensor, NULL, &options, NULL), "no other rank");
  CHECK_INVALID(hvd_remove_process_set(options.process_set), "cannot be removed");

  CHECK(hvd_add_process_set(&last, 1, &options.process_set) == HVD_OK && options.process_set == 1);
  if (rank == last) {
    CHECK(hvd_broadcast(&tensor, 1, last, &options, NULL) == HVD_OK);
    CHECK_INVALID(hvd_broadcast(&tensor, 1, 0, &options, NULL), "invalid root rank");
    CHECK(hvd_join(&last_to_join, &options, NULL) == HVD_OK && last_to_join == last);
  } else {
    CHECK_INVALID(hvd_join(NULL, &options, NULL), "not a member of the provided process set");
    CHECK_INVALID(hvd_barrier(&options, NULL), "not a member of the provided process set");
  }
  CHECK(hvd_remove_process_set(options.process_set) == HVD_OK);
  CHECK_INVALID(hvd_barrier(&options, NULL), "does not exist");
}

static void a_forked_child_knows_its_rank_but_never_speaks_for_it(void) {
  int status = -1;
  const pid_t child = fork();
  if (child == 0) {
    hvd_layout layout = HVD_LAYOUT_INIT;
    CHECK(hvd_get_layout(&layout) == HVD_OK && layout.rank == rank);
    CHECK_FAILS(hvd_barrier(NULL, NULL), HVD_ERROR_NOT_INITIALIZED, "forked child");
    CHECK(hvd_init(NULL) == HVD_OK && hvd_shutdown() == HVD_OK);
    _exit(0);
  }
  CHECK(waitpid(child, &status, 0) == child && status == 0);
  CHECK(hvd_barrier(NULL, NULL) == HVD_OK);
}

static void write_a_byte(void* descriptor) { CHECK(write(*(int*)descriptor, "", 1) == 1); }

static void an_operation_that_nobody_waits_for_notifies_once(void) {
  const int64_t one = 1;
  int32_t value = 1;
  const hvd_tensor tensor = vector_of(&value, &value, &one);
  hvd_options options = HVD_OPTIONS_INIT;
  hvd_request request = 0;
  int ends[2];
  char bytes[2];
  CHECK(pipe(ends) == 0);
  options.op = HVD_SUM;
  options.notify = write_a_byte;
  options.notify_context = &ends[1];
  CHECK_INVALID(hvd_broadcast(&tensor, 1, size, &options, &request), "invalid root rank");
  CHECK(hvd_allreduce(&tensor, 1, &options, &request) == HVD_OK);
  CHECK(read(ends[0], bytes, 2) == 1 && hvd_wait(request, 0) == HVD_OK && value == size);
  CHECK(hvd_barrier(NULL, NULL) == HVD_OK);
  CHECK(close(ends[1]) == 0 && read(ends[0], bytes, 2) == 0 && close(ends[0]) == 0);
}

static void a_wait_names_the_operation_that_it_cannot_end_without(void) {
  hvd_options demanded = HVD_OPTIONS_INIT;
  hvd_request request = 0;
  char name[5] = "old";
  demanded.name = "gradients";
  demanded.flags = HVD_ON_DEMAND;
  if (rank == 0) CHECK(hvd_barrier(&demanded, NULL) == HVD_OK);
  CHECK(hvd_barrier(NULL, &request) == HVD_OK);
  if (rank > 0) {
    CHECK(hvd_wait_or_demand(request, -1, name, sizeof(name)) == HVD_PENDING);
    CHECK(strcmp(name, "grad") == 0 && hvd_barrier(&demanded, NULL) == HVD_OK);
  }
  CHECK_INVALID(hvd_wait_or_demand(request, -1, NULL, 1), "name is NULL");
  CHECK(hvd_wait_on_stream(request, -1, name, sizeof(name)) == HVD_OK);
  CHECK(hvd_wait_or_demand(request, -1, name, sizeof(name)) == HVD_OK && name[0] == '\0');
  CHECK_INVALID(hvd_wait_on_stream(request, -1, NULL, 0), "stale");
}

static void a_rank_knows_its_place_in_a_set(void) {
  const int32_t last = size - 1;
  hvd_process_set set = 0;
  int32_t position = 0;
  int32_t members = 0;
  CHECK(hvd_get_place_in_set(set, &position, &members) == HVD_OK);
  CHECK(position == rank && members == size);
  CHECK_INVALID(hvd_get_place_in_set(77, &position, &members), "does not exist");
  if (size == 1) return;
  CHECK(hvd_add_process_set(&last, 1, &set) == HVD_OK);
  CHECK(hvd_get_place_in_set(set, &position, &members) == HVD_OK);
  CHECK(position == (rank == last ? 0 : -1) && members == 1);
  CHECK(hvd_remove_process_set(set) == HVD_OK);
}

static void a_shutdown_makes_requests_stale(void) {
  char own_name[16];
  hvd_options options = HVD_OPTIONS_INIT;
  hvd_request request = 0;
  snprintf(own_name, sizeof(own_name), "rank%d", rank);
  options.name = own_name;
  CHECK(hvd_barrier(&options, &request) == HVD_OK);
  if (size > 1) CHECK(hvd_wait(request, 1) == HVD_PENDING);
  CHECK(hvd_barrier(NULL, NULL) == HVD_OK && hvd_shutdown() == HVD_OK);
  CHECK_INVALID(hvd_wait(request, -1), "stale");
}

static void an_error_is_told_in_an_exit_handler(void) {
  CHECK(strlen(hvd_last_error()) > 0);
  CHECK_INVALID(hvd_wait(0, 0), "stale");
}

/* Each call differs from the one before in one way, which must not go unnoticed. */
static void a_repeated_call_is_checked_like_the_first(void) {
  int64_t shape[2] = {2, 1};
  int32_t input[3] = {1, 2, 3};
  int32_t output[3] = {0, 0, 0};
  hvd_tensor tensor = vector_of(input, output, shape);
  hvd_options options = HVD_OPTIONS_INIT;
  hvd_request request = 0;
  options.name = "again";
  options.op = HVD_SUM;
#define AGAIN() hvd_allreduce(&tensor, 1, &options, NULL)
  CHECK(AGAIN() == HVD_OK && AGAIN() == HVD_OK && output[1] == 2 * size && output[2] == 0);
  shape[0] = 3;
  CHECK(AGAIN() == HVD_OK && output[2] == 3 * size);
  options.prescale = 2;
  CHECK(AGAIN() == HVD_OK && output[2] == 6 * size);
  options.postscale = 5;
  CHECK(AGAIN() == HVD_OK && output[2] == 30 * size);
  options.op = HVD_MAX;
  CHECK(AGAIN() == HVD_OK && output[2] == 30);
  tensor.output = input + 1;
  CHECK_INVALID(AGAIN(), "overlaps");
  tensor.output = output;
  CHECK(AGAIN() == HVD_OK);
  tensor.input = NULL;
  CHECK_INVALID(AGAIN(), "is NULL");
  tensor.input = input;
  CHECK(hvd_allreduce(&tensor, 1, &options, &request) == HVD_OK && hvd_wait(request, -1) == HVD_OK);
  if (size == 1) return;
  tensor.dtype = rank == 0 ? HVD_UINT32 : HVD_INT32;
  CHECK_FAILS(AGAIN(), HVD_ERROR_MISMATCH, "data types");
  tensor.dtype = HVD_INT32;
  CHECK(AGAIN() == HVD_OK);
  tensor.ndim = rank == 0 ? 2 : 1;
  CHECK_FAILS(AGAIN(), HVD_ERROR_MISMATCH, "shapes");
  tensor.ndim = 1;
  CHECK(AGAIN() == HVD_OK);
  options.scope = "other";
  options.op = rank == 0 ? HVD_MIN : HVD_MAX;
  CHECK_FAILS(AGAIN(), HVD_ERROR_MISMATCH, "other.again");
#undef AGAIN
}

static void shared_memory_outlives_the_job(void) {
  const int64_t rows = 100000;
  void* memory = NULL;
  CHECK(hvd_allocate_shared(0, &memory) == HVD_OK && memory == NULL);
  CHECK(hvd_free_shared(NULL) == HVD_OK);
  CHECK_INVALID(hvd_allocate_shared(1, NULL), "memory is NULL");
  CHECK_FAILS(hvd_allocate_shared(SIZE_MAX, &memory), HVD_ERROR_SYSTEM, "cannot allocate");
  CHECK(hvd_allocate_shared(rows * sizeof(int32_t), &memory) == HVD_OK);
  int32_t* values = memory;
  const hvd_tensor tensor = vector_of(values, values, &rows);
  hvd_options options = HVD_OPTIONS_INIT;
  options.op = HVD_SUM;
  for (int32_t row = 0; row < rows; ++row) values[row] = row;
  for (int job = 0; job < 2; ++job) {
    join();
    CHECK(hvd_allreduce(&tensor, 1, &options, NULL) == HVD_OK && hvd_shutdown() == HVD_OK);
  }
  for (int32_t row = 0; row < rows; ++row) CHECK(values[row] == row * size * size);
  CHECK_INVALID(hvd_free_shared(values + 1), "not from hvd_allocate_shared");
  CHECK(hvd_free_shared(memory) == HVD_OK);
}

int main(void) {
  CHECK(atexit(an_error_is_told_in_an_exit_handler) == 0);
  CHECK(strncmp(hvd_version(), "0.28.1+roundel.", 15) == 0);
  CHECK(!hvd_is_elastic());
  nothing_works_outside_a_job();
  join();
  bad_tensors_are_refused();
  bad_options_are_refused();
  null_pointers_and_unknown_values_are_refused();
  structs_of_their_first_sizes_work();
  a_group_is_reduced_and_its_request_then_goes_stale();
  each_rank_sends_as_many_rows_as_the_receiver_has_rank();
  a_group_is_gathered_into_memory_from_malloc();
  a_set_a_message_and_a_join_work_from_c();
  an_operation_that_nobody_waits_for_notifies_once();
  a_wait_names_the_operation_that_it_cannot_end_without();
  a_rank_knows_its_place_in_a_set();
  a_repeated_call_is_checked_like_the_first();
  a_forked_child_knows_its_rank_but_never_speaks_for_it();
  a_shutdown_makes_requests_stale();
  nothing_works_outside_a_job();
  shared_memory_outlives_the_job();

  /* A program that just ends leaves the job cleanly, so slower ranks still get their result. */
  join();
  CHECK(hvd_barrier(NULL, NULL) == HVD_OK);
  return 0;
}
