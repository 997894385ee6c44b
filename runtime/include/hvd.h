/* The C interface of Roundel: collective operations between the ranks of one job. It is C99.
 *
 * Each function's comment ends with three lines.
 * Memory: who owns what. "Borrowed" memory is the caller's, but must stay valid and untouched for
 *   the stated time. The library uses no other memory of the caller after the call returns.
 * Threads: whether the call blocks, which means that it waits for another rank, a GPU or a file.
 *   Any thread may call any function at any time, but not from a signal handler, and not from a
 *   callback unless this line allows it. Any call may wait while another thread copies a message.
 * Errors: the statuses besides HVD_OK, without their prefix HVD_ERROR_. Every function that returns
 *   a status may also return SYSTEM, and returns INVALID_ARGUMENT for a NULL pointer that is not
 *   described as optional. hvd_last_error() has the details. The library never aborts or exits the
 *   process.
 *
 * A struct with a `struct_size` field may gain fields at its end. Initialize it with its
 * HVD_..._INIT macro, and the program keeps working with later versions of the library. No other
 * existing part of this interface changes between versions. */
#ifndef HVD_H_
#define HVD_H_

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define HVD_API __attribute__((visibility("default")))

/* ---- Errors ---- */

typedef int32_t hvd_status;
enum {
  HVD_OK = 0,
  HVD_PENDING = 1,                /* The operation has not finished yet. */
  HVD_ERROR_INVALID_ARGUMENT = 2, /* Nothing was started. */
  HVD_ERROR_NOT_INITIALIZED = 3,
  HVD_ERROR_MISMATCH = 4,    /* Ranks disagree on this operation. The job stays usable. */
  HVD_ERROR_SHUT_DOWN = 5,   /* A rank, maybe this one, left the job before the operation ran. */
  HVD_ERROR_JOB_FAILED = 6,  /* The job cannot continue. The message names the root cause. */
  HVD_ERROR_INTERRUPTED = 7, /* The `interrupted` callback asked to stop. */
  HVD_ERROR_SYSTEM = 8,      /* The operating system refused something. */
  HVD_ERROR_REMOVED = 9      /* An elastic job has removed this process, which should exit. */
};

/* Returns the message of this thread's latest error, or "". A call that succeeds does not clear it.
 * Memory: The library owns the string, which is valid until this thread's next call.
 * Threads: Each thread has its own message. A callback may call it.
 * Errors: None. */
HVD_API const char* hvd_last_error(void);

/* Returns "0.28.1+roundel.X.Y.Z": the compatible Horovod release, then Roundel's own version.
 * Memory: The library owns the string, which is always valid.
 * Threads: Never blocks.
 * Errors: None. */
HVD_API const char* hvd_version(void);

/* ---- Life cycle ---- */

/* Processes that the program has grouped by its own means, such as an MPI communicator. */
typedef struct hvd_communicator {
  int32_t rank, size;
  /* Overwrites the bytes with those of rank 0, as MPI_Bcast does, and returns 0 on success.
   * hvd_init calls it once, on the calling thread, unless the size is 1. */
  int (*broadcast)(void* context, void* bytes, size_t count);
  void* context;
} hvd_communicator;

typedef struct hvd_init_options {
  size_t struct_size;
  /* Optional. Called on the calling thread about ten times a second while hvd_init waits for
   * other ranks. A non-zero result ends the wait. */
  int (*interrupted)(void* context);
  void* context;
  /* Optional. The job consists of only these launched ranks, renumbered in this order. Unlisted
   * ranks that call hvd_init get a warning, and form a second job of all the unlisted ranks. */
  const int32_t* ranks;
  size_t rank_count;
  /* Optional, and not allowed together with `ranks`. The communicator's members form the job,
   * whatever launched them. */
  const hvd_communicator* communicator;
  /* Optional. Human-readable text that must be equal on all ranks, or hvd_init fails on all. */
  const char* agreement;
  /* Optional, and used only with `communicator`, whose context it gets. Fills `all` with the
   * `count` bytes of every rank in order, as MPI_Allgather does, and returns 0 on success. The
   * ranks exchange keys with it, so that the broadcast carries the job's secret encrypted. */
  int (*allgather)(void* context, const void* own, void* all, size_t count);
} hvd_init_options;
#define HVD_INIT_OPTIONS_INIT {sizeof(hvd_init_options), NULL, NULL, NULL, 0, NULL, NULL, NULL}

/* Joins the job that horovodrun, srun, mpirun or torchrun has started. Without a launcher the
 * process is rank 0 of 1. A repeated call does nothing. `options` is optional. A program that exits
 * without hvd_shutdown leaves the job cleanly.
 * Memory: The options and their contexts are borrowed for the call.
 * Threads: Blocks until every rank has called it. It starts the library's threads.
 * Errors: INVALID_ARGUMENT for bad options or HOROVOD_ variables, INTERRUPTED, REMOVED, and
 *   JOB_FAILED or SHUT_DOWN if another rank will never join. */
HVD_API hvd_status hvd_init(const hvd_init_options* options);

/* Finishes the operations that all ranks have agreed on, and leaves the job. All other operations
 * fail with HVD_ERROR_SHUT_DOWN, on every rank. Then hvd_init may be called again. Does nothing
 * before hvd_init, or in a forked child.
 * Memory: Afterwards nothing is borrowed, and every request and process set is stale.
 * Threads: Blocks until those operations are done. It ends the waits of other threads.
 * Errors: None of its own, even after the job has failed. */
HVD_API hvd_status hvd_shutdown(void);

/* Fails the job: on every rank, pending and later operations fail with HVD_ERROR_JOB_FAILED. No
 * process is ended. `cause` continues the sentence "rank 2 on node1 ...", and is the message of
 * those errors unless the job has failed before.
 * Memory: The string is copied. Pending requests must still be waited for.
 * Threads: Blocks for up to two seconds, until the other ranks have been told.
 * Errors: NOT_INITIALIZED, and INVALID_ARGUMENT for a string over HVD_MAX_NAME_BYTES. */
HVD_API hvd_status hvd_abort(const char* cause);

/* Returns 1 between hvd_init and this process's own hvd_shutdown, and in a child that was forked
 * during that time. Otherwise returns 0.
 * Memory: Nothing is kept.
 * Threads: Never blocks.
 * Errors: None. */
HVD_API int hvd_is_initialized(void);

typedef struct hvd_layout {
  size_t struct_size;
  int32_t rank, size;
  int32_t local_rank, local_size; /* Among the ranks of this host. */
  int32_t cross_rank, cross_size; /* Among the ranks that have this local rank. */
  int32_t is_homogeneous;         /* 1 if all hosts have the same number of ranks. */
} hvd_layout;
#define HVD_LAYOUT_INIT {sizeof(hvd_layout), 0, 0, 0, 0, 0, 0, 0}

/* Fills `layout`, which must be initialized with HVD_LAYOUT_INIT. Unlike operations, this call also
 * works in a forked child.
 * Memory: Nothing is kept.
 * Threads: Never blocks.
 * Errors: NOT_INITIALIZED, and INVALID_ARGUMENT for an unknown `struct_size`. */
HVD_API hvd_status hvd_get_layout(hvd_layout* layout);

/* Sets the callback for `horovodrun --status --stacks`. The library calls `print` on a new thread
 * with all signals blocked, one call at a time. `print` must write the program's stack traces to
 * `fd` as text, and return. At most 64 KiB are shown. NULL removes the callback. A forked child
 * starts without one.
 * Memory: `fd` is the library's; do not close it.
 * Threads: Never blocks.
 * Errors: None of its own. */
HVD_API hvd_status hvd_set_stack_printer(void (*print)(int fd));

/* ---- Elastic jobs ---- */

/* After HVD_ERROR_JOB_FAILED or HVD_ERROR_SHUT_DOWN, or once the ranks have agreed that hosts have
 * changed, each rank calls hvd_shutdown and hvd_init. Any field of the layout except local_rank may
 * then differ. Rank 0 has been in the job longest, and should broadcast its state. */

/* Returns 1 if the launcher may add and remove ranks, else 0. Works before hvd_init.
 * Memory: Nothing is kept.
 * Threads: Never blocks. It reads the environment, which no other thread may be changing.
 * Errors: None. */
HVD_API int hvd_is_elastic(void);

enum { HVD_HOSTS_REMOVED = 1, HVD_HOSTS_ADDED = 2 };

/* Sets `*changes` to the host changes that the launcher has reported to this rank since hvd_init,
 * as a mask of the bits above. Ranks are notified at slightly different times. The mask is always 0
 * in a job that is not elastic.
 * Memory: Nothing is kept.
 * Threads: Never blocks.
 * Errors: NOT_INITIALIZED. */
HVD_API hvd_status hvd_get_host_updates(int32_t* changes);

enum { HVD_STATE_SYNCED = 1, HVD_STATE_COMMITTED = 2 };

/* Tells the launcher that this rank has received the job's state, or has saved a new one. The job
 * ends when no rank with the state is left, and a host whose ranks keep failing before they commit
 * is blacklisted. Repeating a report costs nothing.
 * Memory: Nothing is kept.
 * Threads: Never blocks.
 * Errors: NOT_INITIALIZED, and INVALID_ARGUMENT for an unknown event. */
HVD_API hvd_status hvd_report_state(int32_t event);

/* ---- Process sets ---- */

/* A subset of the job's ranks, which run operations among themselves without waiting for other
 * ranks. When a rank leaves the job, the sets that contain it end. */
typedef int32_t hvd_process_set;
enum { HVD_GLOBAL_PROCESS_SET = 0 };

/* Creates a process set of `count` ranks of the job, given in any order. Every rank of the job must
 * call it, member or not, with the same ranks; it succeeds on all or on none. Ids count from 1, and
 * freed ones are reused, oldest first.
 * Memory: The set is the library's, until hvd_remove_process_set or hvd_shutdown.
 * Threads: Blocks until every rank has called it. All ranks must add and remove sets in the same
 *   order.
 * Errors: NOT_INITIALIZED, SHUT_DOWN, JOB_FAILED, and INVALID_ARGUMENT if the ranks differ between
 *   callers, are not in the job, or form a set already. */
HVD_API hvd_status hvd_add_process_set(const int32_t* ranks, size_t count, hvd_process_set* set);

/* Like hvd_add_process_set, but only the members call it. The set is apart from any that
 * hvd_add_process_set makes of the same ranks, and cannot be removed. A repeated call returns the
 * same set at once. All ranks of the job give the global set.
 * Memory: The set is the library's, until hvd_shutdown.
 * Threads: Blocks until every member has called it. Ranks that share two such sets must create them
 *   in the same order.
 * Errors: NOT_INITIALIZED, SHUT_DOWN, JOB_FAILED, and INVALID_ARGUMENT if the ranks are not in the
 *   job or do not include the caller. */
HVD_API hvd_status hvd_add_process_set_among(const int32_t* ranks, size_t count,
                                             hvd_process_set* set);

/* Removes a process set. Every rank of the job must call it, member or not. An operation of the set
 * that not every member had started fails with HVD_ERROR_MISMATCH.
 * Memory: Frees the set. Its requests must still be waited for.
 * Threads: As hvd_add_process_set.
 * Errors: NOT_INITIALIZED, SHUT_DOWN, JOB_FAILED, and INVALID_ARGUMENT for a stale or the global
 *   set, or if the ranks' arguments differ. */
HVD_API hvd_status hvd_remove_process_set(hvd_process_set set);

/* Sets `*position` to this rank's index among the set's members, or to -1 if it is not a member,
 * and `*size` to the number of members.
 * Memory: Nothing is kept.
 * Threads: Never blocks.
 * Errors: NOT_INITIALIZED, and INVALID_ARGUMENT for a stale set. */
HVD_API hvd_status hvd_get_place_in_set(hvd_process_set set, int32_t* position, int32_t* size);

/* ---- Warnings ---- */

/* Warns the user of a problem that must not be lost in a long log. horovodrun prints the job's
 * first warning on each topic, and repeats it in its last lines. Without horovodrun, each rank that
 * calls this logs its own first warning on the topic.
 * Memory: The strings are copied.
 * Threads: Waits for no other rank.
 * Errors: NOT_INITIALIZED, and INVALID_ARGUMENT for NULL, or a string over HVD_MAX_NAME_BYTES. */
HVD_API hvd_status hvd_warn_once(const char* topic, const char* text);

/* ---- Status and timeline ---- */

/* Counts a training step, for the steps a second that `horovodrun --status` shows. `optimizer` is
 * any number that tells the program's optimizers apart. Those that take turns count as one.
 * Memory: Nothing is kept.
 * Threads: Never blocks.
 * Errors: None of its own. */
HVD_API hvd_status hvd_report_step(uint64_t optimizer);

/* Records the operations of all ranks in `path`, as Chrome trace JSON, until hvd_stop_timeline.
 * The recording outlasts hvd_shutdown and hvd_init. Only rank 0's call counts, and it does nothing
 * if `path` is already being written. The file is on the host of horovodrun, or else of rank 0.
 * Memory: The path is copied.
 * Threads: Blocks until the file is open. Waits for no other rank's program.
 * Errors: NOT_INITIALIZED. A file that cannot be written is logged, and is not an error. */
HVD_API hvd_status hvd_start_timeline(const char* path, int mark_cycles);

/* Completes and closes the file, if there is one. Only rank 0's call counts.
 * Memory: Nothing is kept.
 * Threads: Blocks until the file is written. Waits for no other rank's program.
 * Errors: NOT_INITIALIZED. */
HVD_API hvd_status hvd_stop_timeline(void);

/* ---- Tensors ---- */

typedef int32_t hvd_dtype;
enum {
  HVD_BOOL = 0, /* One byte, 0 or 1. */
  HVD_INT8 = 1,
  HVD_UINT8 = 2,
  HVD_INT16 = 3,
  HVD_UINT16 = 4,
  HVD_INT32 = 5,
  HVD_UINT32 = 6,
  HVD_INT64 = 7,
  HVD_UINT64 = 8,
  HVD_FLOAT16 = 9,
  HVD_BFLOAT16 = 10,
  HVD_FLOAT32 = 11,
  HVD_FLOAT64 = 12,
  HVD_COMPLEX64 = 13, /* Two of HVD_FLOAT32. */
  HVD_COMPLEX128 = 14
};

enum { HVD_DEVICE_CPU = 0, HVD_DEVICE_CUDA = 1 };
enum { HVD_MAX_DIMENSIONS = 64, HVD_MAX_NAME_BYTES = 65536 };

/* A dense tensor in row-major order. A "row" is one index of the first dimension. */
typedef struct hvd_tensor {
  const void* input;
  /* Either `input` itself or memory that does not overlap it. Unused by allgather and alltoall,
   * whose results come from the allocator. */
  void* output;
  const int64_t* shape; /* Of the input. */
  int32_t ndim;
  hvd_dtype dtype;
  int32_t device_type;
  int32_t device_index; /* 0 on the CPU. */
  void* stream;         /* NULL on the CPU. Else a cudaStream_t, where NULL is the default one. */
} hvd_tensor;

/* ---- Shared memory ---- */

/* Allocates host memory that the other ranks of this host can reach. When a process set is on one
 * host and all its ranks pass such memory, an allreduce or a reducescatter copies nothing. In every
 * other way it is ordinary memory: it needs no hvd_init, outlives hvd_shutdown, and a forked child
 * gets a copy. It is aligned to a page and takes whole pages. For 0 bytes, `*memory` is NULL.
 * Memory: The caller's, until hvd_free_shared. Its contents are undefined.
 * Threads: Waits for no other rank.
 * Errors: SYSTEM if memory has run out. */
HVD_API hvd_status hvd_allocate_shared(size_t bytes, void** memory);

/* Returns memory from hvd_allocate_shared to the system. `memory` is optional.
 * Memory: Takes ownership of `memory`, which no operation may be borrowing.
 * Threads: Waits for no other rank.
 * Errors: INVALID_ARGUMENT for any other address. */
HVD_API hvd_status hvd_free_shared(void* memory);

/* ---- GPUs ---- */

/* An operation on CUDA tensors runs on a stream of its process set, after all work that was queued
 * on the tensors' `stream` when the operation was started. hvd_wait, or the blocking call, returns
 * once the GPU has run it, and HVD_OK means that the output is valid. The tensors of a group share
 * one device and one stream, and are aligned to their type. `notify` is called earlier, once the
 * operation is queued.
 *
 * With HOROVOD_ENABLE_ASYNC_COMPLETION=1, an operation counts as finished once it is queued.
 * hvd_wait then makes `stream` wait for it, without blocking the host. So the buffers are in use
 * until `stream` reaches that point. If the job fails meanwhile, the output is undefined, and only
 * later calls return the error. After an error, the buffers are in use until that point under
 * either setting. */

/* Waits until the GPUs have run all operations that have finished. HVD_OK means that their outputs
 * are valid. The call does nothing if there were no such operations.
 * Memory: Afterwards their buffers are no longer borrowed.
 * Threads: Blocks.
 * Errors: NOT_INITIALIZED, JOB_FAILED. */
HVD_API hvd_status hvd_gpu_synchronize(void);

/* Sets `*stream` to the library's stream for a device. That stream waits for every finished
 * operation, so a caching allocator can use it to tell when a buffer is free. After this call, each
 * allgather and alltoall also waits for that stream, and therefore for the work of other process
 * sets. Inside an hvd_allocator, this function and hvd_gpu_allocate use the stream of the
 * allocator's own operation instead, and add no such wait. Neither this nor the functions below
 * need hvd_init.
 * Memory: The stream is the library's, and lasts as long as the process.
 * Threads: The first use of a device blocks while it is opened. An allocator may call it.
 * Errors: INVALID_ARGUMENT if there is no such GPU. */
HVD_API hvd_status hvd_gpu_get_stream(int32_t device, void** stream);

/* Makes `stream` wait for all work that is now queued on any stream of the device. Use it with a
 * framework that does not expose its stream. No stream of the device may be in a graph capture.
 * Memory: Nothing is kept.
 * Threads: Blocks only with a driver before CUDA 12.5. An allocator may call it.
 * Errors: INVALID_ARGUMENT if there is no such GPU. */
HVD_API hvd_status hvd_gpu_await_all_streams(int32_t device, void* stream);

/* Sets `*device` to the GPU that holds `memory`.
 * Memory: Nothing is kept.
 * Threads: Never blocks.
 * Errors: INVALID_ARGUMENT if there is no GPU, and SYSTEM if none holds it. */
HVD_API hvd_status hvd_gpu_find_device(const void* memory, int32_t* device);

/* Waits for all streams as hvd_gpu_await_all_streams does, and copies within the device.
 * Memory: Both buffers are borrowed for the call.
 * Threads: Blocks until the copy is done.
 * Errors: INVALID_ARGUMENT if there is no such GPU. */
HVD_API hvd_status hvd_gpu_copy(int32_t device, void* to, const void* from, size_t bytes);

/* Allocates device memory for a result, stream-ordered on the library's stream. For 0 bytes,
 * `*memory` is NULL.
 * Memory: The caller's, until hvd_gpu_release.
 * Threads: Waits for no stream. An allocator may call it.
 * Errors: INVALID_ARGUMENT if there is no such GPU. */
HVD_API hvd_status hvd_gpu_allocate(int32_t device, size_t bytes, void** memory);

/* Copies the first `bytes` of memory from hvd_gpu_allocate to `to` on the same device, and frees
 * the memory. Both steps are stream-ordered on `stream`. Call it after hvd_wait with the
 * operation's stream, or else with the library's. `memory` is optional, and so is `to` for 0 bytes.
 * Memory: Takes ownership of `memory`. `to` is borrowed until `stream` has run the copy.
 * Threads: Blocks only on a device without memory pools.
 * Errors: INVALID_ARGUMENT if there is no such GPU. */
HVD_API hvd_status hvd_gpu_release(int32_t device, void* memory, void* to, size_t bytes,
                                   void* stream);

/* A framework's allocator of device memory. As with cudaMallocAsync and cudaFreeAsync, both calls
 * are stream-ordered on `stream`, which is one of the library's and lasts as long as the process.
 * They may run on any thread, and must not call the library. Returning NULL fails the job. */
typedef struct hvd_gpu_allocator {
  void* (*allocate)(void* context, int32_t device, size_t bytes, void* stream);
  void (*release)(void* context, int32_t device, void* memory, void* stream);
  void* context;
} hvd_gpu_allocator;

/* Makes the library allocate its scratch memory from `allocator` instead of the driver, which has
 * none left once a framework's cache is full. NULL selects the driver again.
 * Memory: The struct is copied. Its context is borrowed until all of its memory has been released,
 *   which hvd_shutdown does.
 * Threads: Never blocks.
 * Errors: None of its own. */
HVD_API hvd_status hvd_gpu_set_allocator(const hvd_gpu_allocator* allocator);

/* Adds a folder in which to look for libnccl.so.2, before the loader's own path.
 * Memory: The path is copied.
 * Threads: Never blocks.
 * Errors: None of its own. The folder need not exist. */
HVD_API hvd_status hvd_add_nccl_folder(const char* folder);

/* Returns the version code of the NCCL that would be used, such as 21605, or 0 if none is found. It
 * needs neither a GPU nor hvd_init.
 * Memory: Nothing is kept.
 * Threads: May block while the library is loaded.
 * Errors: None. */
HVD_API int32_t hvd_nccl_version(void);

/* ---- Operations ---- */

/* The values are Horovod's. The result is postscale * op(prescale * input). Sums and products of
 * integers wrap, and each scaling step truncates toward zero. An average of integers or of float16
 * never overflows if its result fits. For HVD_BOOL, Sum and Max mean "any", and the others "all".
 * Min and Max propagate NaN, and do not accept complex numbers. Adasum needs an allreduce of real
 * floats. On the CPU, its number of ranks must be a power of two. On GPUs it averages within each
 * host and applies Adasum between hosts, whose number must be a power of two. */
typedef int32_t hvd_reduce_op;
enum { HVD_AVERAGE = 0, HVD_SUM = 1, HVD_ADASUM = 2, HVD_MIN = 3, HVD_MAX = 4, HVD_PRODUCT = 5 };

/* Allocates the result for tensor `index` of an operation, once its shape is known. It may run on a
 * thread of the library, and may call only the library functions whose comments allow it. Returning
 * NULL for more than 0 bytes fails the job. The memory belongs to the caller, whether or not the
 * operation succeeds. On a GPU, its use is stream-ordered on the stream from hvd_gpu_get_stream. */
typedef void* (*hvd_allocator)(void* context, size_t index, const int64_t* shape, int32_t ndim,
                               size_t bytes);

typedef struct hvd_allocation {
  void* memory;
  int64_t rows;
} hvd_allocation;

/* An hvd_allocator for the CPU, whose context is an array of one hvd_allocation for each tensor.
 * Memory: The caller must zero the array first, and free() each `memory` afterwards.
 * Threads: Never blocks.
 * Errors: NULL if memory has run out, or for a NULL context. */
HVD_API void* hvd_allocate_with_malloc(void* context, size_t index, const int64_t* shape,
                                       int32_t ndim, size_t bytes);

enum {
  /* The caller calls hvd_wait next, so no background thread is woken. Until that call the operation
   * may make no progress. */
  HVD_WAIT_FOLLOWS = 1,
  /* The caller starts nothing else until this named operation has finished, and the other ranks
   * can start it at any time that hvd_wait_or_demand asks them to. */
  HVD_ON_DEMAND = 2,
  /* A graph of the program waits for `notify`, though no thread is in hvd_wait. Stall reports then
   * count this rank as blocked, unless it is still using the CPU. */
  HVD_GRAPH_WAITS = 4
};

typedef struct hvd_options {
  size_t struct_size;
  /* Ranks match operations by name, in any order. A name is free again once its operation has
   * finished. Operations with a NULL or empty name match by their order on each rank. */
  const char* name;
  /* Optional. A namespace for `name`; messages show "scope.name". Python, Julia and hvd.hpp pass
   * the function's name, such as "allreduce" or "grouped_allreduce", or "message" for a send. */
  const char* scope;
  uint32_t flags;
  hvd_reduce_op op; /* These three are for allreduce and reducescatter. */
  double prescale, postscale;
  hvd_allocator allocate; /* For allgather and alltoall. */
  void* allocator_context;
  /* Names are matched within this set. Results are in the order of its members' ranks, and "all
   * ranks" below means its members. A root or a peer is always a rank of the job. */
  hvd_process_set process_set;
  /* Optional, for an event loop. If the operation is started, this is called exactly once, when
   * hvd_wait would no longer wait; that may be before the starting call has returned. It runs on
   * any thread, under a lock: it must only wake another thread, and call nothing of the library.
   * Without HVD_WAIT_FOLLOWS, such an operation is never held back for a caller that might wait. */
  void (*notify)(void* context);
  void* notify_context;
} hvd_options;
#define HVD_OPTIONS_INIT \
  {sizeof(hvd_options), NULL, NULL, 0, HVD_AVERAGE, 1.0, 1.0, NULL, NULL, 0, NULL, NULL}

/* Identifies an operation in flight. Never 0, and never reused within a process. */
typedef uint64_t hvd_request;

/* Each function below starts one operation, which every rank must start too. With a NULL `request`
 * it blocks until the result is ready. Otherwise it returns at once, and hvd_wait collects the
 * outcome; if nothing was started, `*request` is 0. `options` is optional. Several tensors form a
 * group: one operation, with one name. Structs, shapes and names are copied.
 *
 * Every operation may be refused with NOT_INITIALIZED, or with INVALID_ARGUMENT: for an unknown
 * enum or flag, a negative or overflowing shape, an output that overlaps its input, a stale set, a
 * root or peer that is not a member, or a name that is in flight. The other ranks are not told of a
 * refusal. A started operation may fail with MISMATCH, on all ranks alike. SHUT_DOWN and JOB_FAILED
 * may come either as a refusal or as the outcome. */

/* Reduces the tensors of all ranks, element by element.
 * Memory: Inputs and outputs are borrowed until the operation has finished.
 * Threads: Blocks if `request` is NULL.
 * Errors: Those of every operation. MISMATCH if types, shapes, `op` or factors differ. */
HVD_API hvd_status hvd_allreduce(const hvd_tensor* tensors, size_t count,
                                 const hvd_options* options, hvd_request* request);

/* Concatenates the rows of all ranks in rank order. The number of rows may differ between ranks.
 * Memory: Inputs and the allocator's context are borrowed until the operation has finished. The
 *   results are the caller's.
 * Threads: Blocks if `request` is NULL.
 * Errors: Those of every operation. MISMATCH if types or rows' shapes differ, or for a scalar. */
HVD_API hvd_status hvd_allgather(const hvd_tensor* tensors, size_t count,
                                 const hvd_options* options, hvd_request* request);

/* Copies the input of rank `root` to the output of every rank.
 * Memory: Inputs and outputs are borrowed until the operation has finished.
 * Threads: Blocks if `request` is NULL.
 * Errors: Those of every operation. MISMATCH if types, shapes or roots differ. */
HVD_API hvd_status hvd_broadcast(const hvd_tensor* tensors, size_t count, int32_t root,
                                 const hvd_options* options, hvd_request* request);

/* Sends the next `send_rows[r]` rows to each rank r, or equal parts if `send_rows` is NULL. The
 * result is in the order of the senders. `received_rows` is optional, and gets the number of rows
 * from each. Both lists have an entry for every rank.
 * Memory: As hvd_allgather. `send_rows` is copied, and `received_rows` borrowed.
 * Threads: Blocks if `request` is NULL.
 * Errors: As hvd_allgather, and INVALID_ARGUMENT if the rows cannot be split that way. */
HVD_API hvd_status hvd_alltoall(const hvd_tensor* tensor, const int64_t* send_rows,
                                int64_t* received_rows, const hvd_options* options,
                                hvd_request* request);

/* Reduces like allreduce, and leaves each rank its share of the rows in `output`, which must not
 * overlap the input. Of d rows and n ranks, rank r gets d / n, and one more if r < d % n.
 * Memory: Inputs and outputs are borrowed until the operation has finished.
 * Threads: Blocks if `request` is NULL.
 * Errors: As hvd_allreduce, and INVALID_ARGUMENT for a scalar. */
HVD_API hvd_status hvd_reducescatter(const hvd_tensor* tensors, size_t count,
                                     const hvd_options* options, hvd_request* request);

/* Finishes once every rank has started it. It does not wait for other operations.
 * Memory: Nothing is kept.
 * Threads: Blocks if `request` is NULL.
 * Errors: Those of every operation. */
HVD_API hvd_status hvd_barrier(const hvd_options* options, hvd_request* request);

/* Declares that this rank has run out of work. The join finishes once every rank of the set has
 * started it. `last_rank` is optional, and gets the last rank to join, as a rank of the job.
 * Meanwhile this rank can start nothing else in that set. It passes the others' barriers, and adds
 * nothing to their allreduces, though it counts for Average. Their other operations fail with
 * HVD_ERROR_MISMATCH.
 * Memory: `last_rank` is borrowed until the operation has finished.
 * Threads: Blocks if `request` is NULL.
 * Errors: Those of every operation, and INVALID_ARGUMENT for a name. */
HVD_API hvd_status hvd_join(int32_t* last_rank, const hvd_options* options, hvd_request* request);

/* Sends the input to one rank. Messages match by set and name, and those with equal names by their
 * order; a name may be in flight many times. A send does not wait for its receive, unless the
 * receiver has already buffered 1 GiB from this rank.
 * Memory: The input is borrowed until the operation has finished.
 * Threads: Blocks if `request` is NULL.
 * Errors: Those of every operation. */
HVD_API hvd_status hvd_send(const hvd_tensor* tensor, int32_t peer, const hvd_options* options,
                            hvd_request* request);

/* Receives what hvd_send has sent, into the output. It ignores `input`.
 * Memory: The output is borrowed until the operation has finished.
 * Threads: Blocks if `request` is NULL.
 * Errors: Those of every operation. MISMATCH if the type or shape is not the sender's. */
HVD_API hvd_status hvd_recv(const hvd_tensor* tensor, int32_t peer, const hvd_options* options,
                            hvd_request* request);

/* Like hvd_recv, but takes the first matching message from any member of the set. `sender` is
 * optional, and gets that member's rank in the job. A message that matches several receives goes
 * to the one that was started first.
 * Memory: The output and `sender` are borrowed until the operation has finished.
 * Threads: Blocks if `request` is NULL.
 * Errors: As hvd_recv, and INVALID_ARGUMENT in a set of one. SHUT_DOWN comes only when all other
 *   members have left. */
HVD_API hvd_status hvd_recv_any(const hvd_tensor* tensor, int32_t* sender,
                                const hvd_options* options, hvd_request* request);

/* Waits up to `timeout_ms`, or without limit if that is negative. Any status but HVD_PENDING is the
 * operation's outcome, and makes the request stale.
 * Memory: Unless it returns HVD_PENDING, it frees the request, and the operation's memory is no
 *   longer borrowed.
 * Threads: Any thread may wait, not only the one that started the operation. The waiting thread may
 *   transfer data itself. It then overruns the timeout by the length of that transfer, or by
 *   seconds if the transfer fails.
 * Errors: The operation's own, and INVALID_ARGUMENT for a stale request. */
HVD_API hvd_status hvd_wait(hvd_request request, int64_t timeout_ms);

/* Like hvd_wait, but it detects one kind of deadlock: the request needs a rank that waits for an
 * HVD_ON_DEMAND operation which this rank has not started. The call then returns HVD_PENDING, and
 * writes that operation's name to `name`, truncated to `capacity` bytes including the final NUL.
 * Start that operation, and wait again. Otherwise it writes "". Within one process set the deadlock
 * is detected at once. Other sets are queried whenever `limit_ms` runs out, and a later call
 * returns their answer. With a `capacity` of 0, the call is the same as hvd_wait.
 * Memory: As hvd_wait.
 * Threads: As hvd_wait.
 * Errors: As hvd_wait. */
HVD_API hvd_status hvd_wait_or_demand(hvd_request request, int64_t limit_ms, char* name,
                                      size_t capacity);

/* Like hvd_wait_or_demand, but an operation on CUDA tensors only has to be queued. Their stream
 * then waits for it, while the host can go on. After HVD_OK the request stays valid, and only a
 * later hvd_wait tells whether the output is: before that, queue no work that cannot be undone.
 * Memory: After HVD_OK, the buffers are in use until the stream reaches this point.
 * Threads: As hvd_wait.
 * Errors: As hvd_wait. An error makes the request stale. */
HVD_API hvd_status hvd_wait_on_stream(hvd_request request, int64_t limit_ms, char* name,
                                      size_t capacity);

/* Sets `*finished` to 1 if the operation has succeeded or failed, else 0.
 * Memory: The request stays valid, and must still be waited for.
 * Threads: Never blocks.
 * Errors: INVALID_ARGUMENT for a stale request. */
HVD_API hvd_status hvd_poll(hvd_request request, int* finished);

/* Sets `*count` to the number of ranks that have not started the request's collective, and writes
 * up to `capacity` of them to `ranks`, as ranks of the job in ascending order. It finds none for a
 * send or a receive, while the set transfers data, or if the launcher does not answer.
 * Memory: The request stays valid. `ranks` is optional if `capacity` is 0.
 * Threads: Blocks until the other ranks' next heartbeats, usually for half a second.
 * Errors: NOT_INITIALIZED, and INVALID_ARGUMENT for a stale request. */
HVD_API hvd_status hvd_find_missing_ranks(hvd_request request, int32_t* ranks, size_t capacity,
                                          size_t* count);

#ifdef __cplusplus
}
#endif

#endif /* HVD_H_ */
