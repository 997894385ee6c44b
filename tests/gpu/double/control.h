/* Controls libsimulated_gpu.so, a strict stand-in for the CUDA driver and NCCL, and plays the part
 * of a framework. C++ tests link it or load it by path, and Python tests load it with ctypes.
 *
 * No function here needs cuInit or a current context. A NULL stream is the default stream of the
 * device that is named, or that holds the memory. Any thread may call any function.
 *
 * Order is judged as the host threads of a process see it together: once one of them has waited for
 * some work, all that any of them queues later is after that work. */
#pragma once

#include <stddef.h> /* NOLINT(modernize-deprecated-headers) */
#include <stdint.h> /* NOLINT(modernize-deprecated-headers) */

#define SIMGPU_API __attribute__((visibility("default")))

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Options ----
 *
 * Each is also read from SIMULATED_GPU_<NAME IN CAPITALS>. An unknown name ends the process.
 *
 *   seed                  1      of the order in which streams run
 *   devices               4      with 0, cuInit finds no device
 *   driver_version        12060
 *   nccl_version          22703  calling what this version lacks is a violation, and so is running
 *                                into one of its faults with non-blocking communicators
 *   init_error            0      what cuInit returns: 34 for the stub
 *   module_error          0      what cuModuleLoadData returns: 222 for PTX that is too new
 *   memory_pools          1      with 0, the attribute says so and cuMemAllocAsync fails
 *   memory_mib            8192   of each device, as this process sees it
 *   capturing             0      with 1, cuStreamIsCapturing says so of every framework's stream
 *   setup_delay_ms        0      before a communicator's set-up begins; -1 for as long as it is -1
 *   setup_error           0      what that set-up then fails with: 2 for a system error
 *   connect_hangs         0      while 1, a blocking communicator's first launch does not return,
 *                                even after an abort, as when NCCL connects to a peer that has died
 *   kernels_hang          0      while 1, NCCL's kernels start but never end, and raise no error
 *   abort_hangs           0      while 1, ncclCommAbort ends the kernels but does not return
 *   remote_errors         0      with 1, a peer's death also raises ncclRemoteError
 *   abort_waits           1      ncclCommAbort blocks until the streams have passed the work of all
 *                                communicators on its device, as the real one does
 *   ignore_library_waits  0      with 1, cuStreamWaitEvent does nothing if the waiting stream is
 *                                from cuStreamCreateWithPriority
 *   ignore_user_waits     0      the same for all other streams, and for cudaStreamWaitEvent
 *   watchdog_ms           60000  how long NCCL may wait for a living peer before it is a violation
 *   record_only           0      with 1, a violation does not abort the process
 *
 * NCCL's data goes over loopback, unless SIMULATED_GPU_IFNAME or NCCL_SOCKET_IFNAME names an
 * interface. */
SIMGPU_API void simgpu_set_option(const char* name, int64_t value);

/* Options go back to the environment's, and counters to 0, except those of what is live.
 * Violations are forgotten. */
SIMGPU_API void simgpu_reset(void);

/* Every live communicator reports ncclSystemError from now on, and its work hangs until it is
 * aborted. ncclGetLastError gives `text`. */
SIMGPU_API void simgpu_raise_nccl_error(const char* text);

/* ---- What happened, in the whole process ----
 *
 * An unknown name ends the process. The counters are:
 *
 *   launches, pack_launches, unpack_launches, adasum_launches
 *   uploads, downloads, copies       by the driver's functions
 *   nccl_calls                       the sum of the next seven
 *   allreduce, reduce, reducescatter, allgather, broadcast, send, recv
 *   nccl_launches                    a whole group is one
 *   comms_made, comms_aborted, comms_destroyed, live_comms
 *   live_calls                       of NCCL, that connect_hangs or abort_hangs holds up
 *   host_waits                       cuEventSynchronize, and downloads to pageable memory
 *   device_syncs                     cuCtxSynchronize, cuMemFree and cuMemFreeHost
 *   live_allocations                 of device memory by the driver's functions
 *   live_user_allocations            by simgpu_allocate
 *   live_pinned, live_events, live_streams */
SIMGPU_API int64_t simgpu_counter(const char* name);
SIMGPU_API void simgpu_reset_counters(void);

SIMGPU_API int32_t simgpu_violation_count(void);
/* The text lasts until simgpu_reset. NULL if there is no such violation. */
SIMGPU_API const char* simgpu_violation(int32_t index);

/* ---- The framework's side ---- */

/* It lasts as long as the process. */
SIMGPU_API void* simgpu_create_stream(int32_t device);
/* What `stream` gets from now on runs after all that `other` holds now. */
SIMGPU_API void simgpu_wait_stream(int32_t device, void* stream, void* other);
/* Blocks until the stream has run all that it holds. */
SIMGPU_API void simgpu_synchronize(int32_t device, void* stream);
/* 1 if it has, else 0. This orders nothing. */
SIMGPU_API int32_t simgpu_is_idle(int32_t device, void* stream);
/* What the stream gets from now on does not run until it is released. */
SIMGPU_API void simgpu_hold(int32_t device, void* stream);
SIMGPU_API void simgpu_release(int32_t device, void* stream);

/* Memory that holds garbage, in the order of `stream`. It is aligned to 256. NULL for 0 bytes. */
SIMGPU_API void* simgpu_allocate(int32_t device, size_t bytes, void* stream);
/* As Tensor.record_stream in PyTorch: the free will be after all that `stream` holds by then.
 * `memory` may point anywhere into the allocation. */
SIMGPU_API void simgpu_record_stream(void* memory, void* stream);
/* Frees in the order of the stream that the memory was allocated on, as a caching allocator does.
 */
SIMGPU_API void simgpu_free(void* memory);

/* Takes the bytes at once, and writes them when the stream gets there. */
SIMGPU_API void simgpu_write(void* to, const void* from, size_t bytes, void* stream);
/* Reads in the order of `stream`, and blocks until that stream alone has got there. */
SIMGPU_API void simgpu_read(void* to, const void* from, size_t bytes, void* stream);
/* Between two places on one device, in the order of `stream`. */
SIMGPU_API void simgpu_copy(void* to, const void* from, size_t bytes, void* stream);

#ifdef __cplusplus
}
#endif
