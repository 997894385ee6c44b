/* The C interface of Roundel: collective operations between the ranks of one job.
 *
 * Threads. Every function may be called from any thread.
 * Errors. A function that can fail returns a status, and hvd_last_error() says why. The library
 *   never aborts or exits the process.
 * Memory. Structs, shapes and names are copied before a call returns. Tensor data and allocator
 *   contexts are borrowed until the operation has finished.
 * Growth. A struct with a `struct_size` field may gain fields at its end. Start from its
 *   HVD_..._INIT macro, and the program keeps working with later libraries.
 */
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
  HVD_ERROR_JOB_FAILED = 6,  /* The job cannot go on. The message gives the first cause. */
  HVD_ERROR_INTERRUPTED = 7, /* The `interrupted` callback asked to stop. */
  HVD_ERROR_SYSTEM = 8,      /* The operating system refused something. */
  HVD_ERROR_REMOVED = 9      /* An elastic job needs this process no more. It should exit. */
};

/* The message of this thread's latest error. Valid until this thread's next call. */
HVD_API const char* hvd_last_error(void);

/* "0.28.1+roundel.X.Y.Z": the Horovod release whose interface is kept, then our own version. */
HVD_API const char* hvd_version(void);

/* ---- Life cycle ---- */

/* A group of processes that the program has formed by its own means, such as an MPI communicator.
 */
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
  /* Optional. Only these of the launched ranks form the job, numbered in this order. Callers that
   * are not listed get a warning, and form a job of all the ranks that are not. */
  const int32_t* ranks;
  size_t rank_count;
  /* Optional, and not together with `ranks`. Its members form the job, whatever launched them. */
  const hvd_communicator* communicator;
  /* Optional. Text for people. Unless it is the same on every rank, hvd_init fails on all. */
  const char* agreement;
} hvd_init_options;
#define HVD_INIT_OPTIONS_INIT {sizeof(hvd_init_options), NULL, NULL, NULL, 0, NULL, NULL}

/* Joins the job that horovodrun, srun, mpirun or torchrun has started, and returns when every rank
 * has. Without a launcher the process is rank 0 of 1. A repeated call does nothing. `options` may
 * be NULL. */
HVD_API hvd_status hvd_init(const hvd_init_options* options);

/* Finishes the operations that all ranks have agreed on, and leaves the job. All others fail with
 * HVD_ERROR_SHUT_DOWN, on every rank. Afterwards no buffer is in use, every request is stale, and
 * hvd_init may be called again. Does nothing before hvd_init, or in a forked child. */
HVD_API hvd_status hvd_shutdown(void);

/* 1 between hvd_init and this process's own hvd_shutdown, else 0. */
HVD_API int hvd_is_initialized(void);

typedef struct hvd_layout {
  size_t struct_size;
  int32_t rank, size;
  int32_t local_rank, local_size; /* Among the ranks of this host. */
  int32_t cross_rank, cross_size; /* Among the ranks that have this local rank. */
  int32_t is_homogeneous;         /* 1 if every host has as many ranks. */
} hvd_layout;
#define HVD_LAYOUT_INIT {sizeof(hvd_layout), 0, 0, 0, 0, 0, 0, 0}

/* Works in a forked child too, where operations do not. */
HVD_API hvd_status hvd_get_layout(hvd_layout* layout);

/* For `horovodrun --status --stacks`. The library calls `print` on a new thread with all signals
 * blocked, one call at a time. It writes the program's stacks to `fd`, as text of which 64 KiB are
 * shown, and returns. NULL removes it. A forked child starts without one. */
HVD_API hvd_status hvd_set_stack_printer(void (*print)(int fd));

/* ---- Elastic jobs ---- */

/* After HVD_ERROR_JOB_FAILED or HVD_ERROR_SHUT_DOWN, or once the ranks have agreed that hosts have
 * changed, each calls hvd_shutdown and hvd_init. The layout may then differ, but for local_rank.
 * Rank 0 has been in the job longest, and should broadcast its state. */

/* Sets `*changes` to what the launcher has told this rank since hvd_init, as a sum of these bits.
 * Ranks hear it at slightly different times. It is always 0 in a job that is not elastic. */
enum { HVD_HOSTS_REMOVED = 1, HVD_HOSTS_ADDED = 2 };
HVD_API hvd_status hvd_get_host_updates(int32_t* changes);

/* Tells the launcher that this rank has received the job's state, or has saved a new one. The job
 * ends when no rank with the state is left, and a host whose ranks keep failing before they commit
 * is blacklisted. It never waits, and a repeat costs nothing. */
enum { HVD_STATE_SYNCED = 1, HVD_STATE_COMMITTED = 2 };
HVD_API hvd_status hvd_report_state(int32_t event);

/* ---- Process sets ---- */

/* Some of the job's ranks, which run operations among themselves and wait for no other. A rank that
 * leaves the job ends the sets that it is in. */
typedef int32_t hvd_process_set;
enum { HVD_GLOBAL_PROCESS_SET = 0 };

/* Every rank of the job calls these two, member or not, in the same order and with the same
 * arguments. They block, and then succeed on all ranks or on none. Ids count from 1, and freed ones
 * are used again, oldest first. An operation that not every member had started fails at removal. */
HVD_API hvd_status hvd_add_process_set(const int32_t* ranks, size_t count, hvd_process_set* set);
HVD_API hvd_status hvd_remove_process_set(hvd_process_set set);

/* Gives this rank's position among the members, or -1 if it is none, and their number. */
HVD_API hvd_status hvd_get_place_in_set(hvd_process_set set, int32_t* position, int32_t* size);

/* ---- Timeline ---- */

/* Rank 0 records its operations in `path`, as Chrome trace JSON; other ranks do nothing. The path
 * that is being written changes nothing. A file that cannot be written is logged, and no error. */
HVD_API hvd_status hvd_start_timeline(const char* path, int mark_cycles);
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

/* Dense, in row-major order. A "row" is one index of the first dimension. */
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

/* ---- GPUs ---- */

/* An operation on CUDA tensors runs after all that their `stream` held when it was started. It has
 * finished once it is queued on the library's own stream. hvd_wait, or the blocking call, then
 * makes `stream` wait for it, while the host does not. So the buffers are in use until `stream` has
 * got that far. The tensors of a group share one device and one stream, and are aligned to their
 * type.
 *
 * If the job fails meanwhile, the output is undefined, and only later calls return the error. */

/* Blocks until the GPUs have run all operations that have finished. HVD_OK means that their outputs
 * are right. It does nothing if there were none. */
HVD_API hvd_status hvd_gpu_synchronize(void);

/* The library's own stream for a device, which lasts as long as the process. A caching allocator
 * needs it, to know when a buffer is free. It fails, and says why, if there is no such GPU. An
 * allocator may call it. */
HVD_API hvd_status hvd_gpu_get_stream(int32_t device, void** stream);

/* These three are for a framework that tells neither its stream nor its device's index.
 *
 * The first makes `stream` wait for all that any stream of the device holds now. With a driver
 * before CUDA 12.5, the host waits instead. No stream of the device may be in a graph capture. An
 * allocator may call it. The second says which device holds `memory`. The third waits likewise,
 * copies within the device, and blocks until that is done. */
HVD_API hvd_status hvd_gpu_await_all_streams(int32_t device, void* stream);
HVD_API hvd_status hvd_gpu_find_device(const void* memory, int32_t* device);
HVD_API hvd_status hvd_gpu_copy(int32_t device, void* to, const void* from, size_t bytes);

/* Memory for a result, in the order of the library's stream. An allocator may call it. */
HVD_API hvd_status hvd_gpu_allocate(int32_t device, size_t bytes, void** memory);
/* Copies the first `bytes` of such memory to `to` on the same device, and frees it, both in the
 * order of `stream`. Call it after hvd_wait with the operation's stream, or else with the
 * library's. */
HVD_API hvd_status hvd_gpu_release(int32_t device, void* memory, void* to, size_t bytes,
                                   void* stream);

/* Adds a folder in which to look for libnccl.so.2, before the loader's own path. */
HVD_API hvd_status hvd_add_nccl_folder(const char* folder);
/* The version code of the NCCL that would be used, such as 21605, or 0 if none is found. It needs
 * neither a GPU nor hvd_init. */
HVD_API int32_t hvd_nccl_version(void);

/* ---- Operations ---- */

/* The values are Horovod's. The result is postscale * op(prescale * input).
 * Integers wrap, and each scaling step truncates toward zero. For HVD_BOOL, Sum and Max mean
 * "any", and the others "all". Min and Max pass NaN on, and take no complex numbers. Adasum is for
 * an allreduce of real floats, over a power of two of ranks. On GPUs it is the mean within each
 * host and Adasum over a power of two of hosts, and NCCL's Min and Max may drop a NaN. */
typedef int32_t hvd_reduce_op;
enum { HVD_AVERAGE = 0, HVD_SUM = 1, HVD_ADASUM = 2, HVD_MIN = 3, HVD_MAX = 4, HVD_PRODUCT = 5 };

/* Provides the result for tensor `index` of an operation, once its shape is known. It may run on
 * a thread of the library, and must call only those of its functions that say so. Returning NULL
 * for more than 0 bytes fails the job. The memory belongs to the caller, whether or not the
 * operation succeeds. */
typedef void* (*hvd_allocator)(void* context, size_t index, const int64_t* shape, int32_t ndim,
                               size_t bytes);

enum {
  /* The caller goes straight on to hvd_wait, so no background thread is woken. Until that call
   * the operation may make no progress. */
  HVD_WAIT_FOLLOWS = 1
};

typedef struct hvd_options {
  size_t struct_size;
  /* Ranks match operations by name, in any order. A name is free again once its operation has
   * finished. Operations with a NULL or empty name match by their order on each rank. */
  const char* name;
  /* Optional. Keeps equal names apart; messages show "scope.name". */
  const char* scope;
  uint32_t flags;
  hvd_reduce_op op; /* These three are for allreduce and reducescatter. */
  double prescale, postscale;
  hvd_allocator allocate; /* For allgather and alltoall. */
  void* allocator_context;
  /* Names are matched within it. Results are in the order of its members' ranks, and "all ranks"
   * below means those. A root or a peer is always a rank of the job. */
  hvd_process_set process_set;
  /* Optional, for an event loop. If the operation is started, this is called exactly once, when
   * hvd_wait would no longer wait; that may be before the starting call has returned. It runs on
   * any thread, under a lock: it must only wake another thread, and call nothing of the library.
   * Such an operation is never held back for a caller that might wait. */
  void (*notify)(void* context);
  void* notify_context;
} hvd_options;
#define HVD_OPTIONS_INIT \
  {sizeof(hvd_options), NULL, NULL, 0, HVD_AVERAGE, 1.0, 1.0, NULL, NULL, 0, NULL, NULL}

/* Names an operation in flight. Never 0, and never reused within a process. */
typedef uint64_t hvd_request;

/* Each function below starts one operation, which every rank must start too. With a NULL
 * `request` it blocks until the result is there. Otherwise it returns at once, and hvd_wait
 * collects the outcome. `options` may be NULL where the defaults do. Several tensors form a
 * group: one operation, with one name. */

/* Combines the tensors of all ranks, element by element. */
HVD_API hvd_status hvd_allreduce(const hvd_tensor* tensors, size_t count,
                                 const hvd_options* options, hvd_request* request);

/* Joins the rows of all ranks in rank order. Their number may differ between ranks. */
HVD_API hvd_status hvd_allgather(const hvd_tensor* tensors, size_t count,
                                 const hvd_options* options, hvd_request* request);

/* Copies the input of rank `root` to the output of every rank. */
HVD_API hvd_status hvd_broadcast(const hvd_tensor* tensors, size_t count, int32_t root,
                                 const hvd_options* options, hvd_request* request);

/* Sends the next `send_rows[r]` rows to each rank r, or equal parts if `send_rows` is NULL. The
 * result is in the order of the senders. `received_rows`, unless NULL, is borrowed and gets the
 * number of rows from each. */
HVD_API hvd_status hvd_alltoall(const hvd_tensor* tensor, const int64_t* send_rows,
                                int64_t* received_rows, const hvd_options* options,
                                hvd_request* request);

/* Combines like allreduce, and leaves each rank its share of the rows in `output`, which must not
 * overlap the input. Of d rows and n ranks, rank r gets d / n, and one more if r < d % n. */
HVD_API hvd_status hvd_reducescatter(const hvd_tensor* tensors, size_t count,
                                     const hvd_options* options, hvd_request* request);

/* Finishes once every rank has started it. It does not wait for other operations. */
HVD_API hvd_status hvd_barrier(const hvd_options* options, hvd_request* request);

/* For a rank that has run out of work. It finishes once every rank of the job has started it, and
 * `last_rank`, unless NULL, is borrowed and gets the last to do so. Meanwhile this rank can start
 * nothing else in the global set. It passes the others' barriers, and adds nothing to their
 * allreduces, though it counts for Average. Their other operations fail with HVD_ERROR_MISMATCH. */
HVD_API hvd_status hvd_join(int32_t* last_rank, const hvd_options* options, hvd_request* request);

/* Between two ranks only. Messages match by set and name, and among equals by their order; a name
 * may be in flight many times. A send does not wait for its receive, until the receiver holds 1 GiB
 * from this rank. A receive ignores `input`, and fails if the type or shape is not the sender's. */
HVD_API hvd_status hvd_send(const hvd_tensor* tensor, int32_t peer, const hvd_options* options,
                            hvd_request* request);
HVD_API hvd_status hvd_recv(const hvd_tensor* tensor, int32_t peer, const hvd_options* options,
                            hvd_request* request);

/* Waits up to `timeout_ms`, or without limit if that is negative. HVD_PENDING leaves the request
 * and its buffers in use. Any other status is the operation's outcome, and makes the request
 * stale. A stale request gives HVD_ERROR_INVALID_ARGUMENT. The calling thread may move data
 * itself, and then overruns the timeout by the length of that transfer. */
HVD_API hvd_status hvd_wait(hvd_request request, int64_t timeout_ms);

/* Sets `*finished` to 1 if the operation has succeeded or failed, else 0. Never waits, and leaves
 * the request valid. */
HVD_API hvd_status hvd_poll(hvd_request request, int* finished);

#ifdef __cplusplus
}
#endif

#endif /* HVD_H_ */
