// The functions of the simulated NCCL.
#include <algorithm>
#include <cctype>

#include "collectives.h"
#include "control.h"

using namespace simgpu;
using nccl::Result;
using CudaStream = hvd::cuda::Stream;

namespace {

struct Group {
  int depth = 0;
  std::vector<Call> calls;
};
std::map<std::thread::id, Group>& open_groups() {
  return lasting<std::map<std::thread::id, Group>>();
}

Result call(std::string_view function, const std::function<Result()>& body) {
  Result result = kInvalidUsage;
  enter(function, [&] { result = body(); });
  return result;
}

void require_version(int version) {
  require(option("nccl_version") >= version, "NCCL ", option("nccl_version"), " lacks it");
}

// Whether the simulated version is one of 2.`first` to 2.`last`.
bool is_version(int first, int last) {
  const std::int64_t minor = (option("nccl_version") - 20000) / 100;
  return first <= minor && minor <= last;
}

void hang_while(std::string_view name) {
  ++counter("live_calls");
  wait_until([&] { return option(name) == 0; });
  --counter("live_calls");
}

std::shared_ptr<Communicator> find(nccl::Comm handle) {
  const auto found = live_communicators().find(handle);
  require(found != live_communicators().end(),
          "the communicator has been aborted or destroyed, or never was one");
  return found->second;
}

void require_one_thread(const Communicator& comm) {
  require(!comm.grouping_thread || comm.grouping_thread == std::this_thread::get_id(),
          "two threads use the communicator at once");
}

void require_ready(const Communicator& comm) {
  require_one_thread(comm);
  require(comm.error != Result::kSuccess || (comm.is_connected && comm.polls_left == 0),
          "an earlier call is still in progress: poll ncclCommGetAsyncError first");
}

Result defer(Communicator& comm, std::function<void()> work) {
  // NCCL 2.19 to 2.25 keep the state of a call per thread, and not per communicator.
  thread_local const Communicator* first_used = nullptr;
  if (is_version(19, 25) && comm.is_connected) {
    if (first_used == nullptr) first_used = &comm;
    require(first_used == &comm, "NCCL crashes: a thread uses a second non-blocking communicator");
  }
  comm.calling_thread = std::this_thread::get_id();
  comm.polls_left = 2 + static_cast<int>(world().random() % 2);
  comm.after_polls = std::move(work);
  return kInProgress;
}

void retire(nccl::Comm handle) {
  const auto comm = find(handle);
  live_communicators().erase(handle);
  --counter("live_comms");
  comm->close();
}

// NCCL's abort frees device memory, which waits for the kernels of every communicator.
void wait_for_kernels(const std::shared_ptr<Communicator>& aborted) {
  std::map<std::shared_ptr<Communicator>, std::uint64_t> ends{{aborted, aborted->launches_queued}};
  for (const auto& [handle, comm] : live_communicators()) {
    if (comm->device == aborted->device) ends[comm] = comm->launches_queued;
  }
  const Time start = now();
  wait_until([&] {
    std::erase_if(ends, [](const auto& end) { return end.first->launches_finished >= end.second; });
    require(ends.empty() || !has_outlasted_watchdog(start),
            "it hangs, waiting for NCCL's work on its device: abort all communicators at once");
    return ends.empty();
  });
}

Result create(nccl::Comm* handle, int size, const nccl::UniqueId& id, int rank, bool is_blocking) {
  require(rank >= 0 && rank < size, "there is no rank ", rank, " among ", size);
  require(is_unique_id(id), "the id is not from ncclGetUniqueId");
  require(!open_groups().contains(std::this_thread::get_id()), "in a group, it is not simulated");
  require(is_blocking || current_device() == 0 || !is_version(14, 23),
          "a non-blocking communicator on device ", current_device(), " makes a context on GPU 0");
  const auto comm = std::make_shared<Communicator>(id, rank, size, current_device(), is_blocking);
  // Handles are never used twice, so that a stale one is recognised.
  auto* made = reinterpret_cast<nccl::Comm>(&lasting<std::deque<char>>().emplace_back());
  live_communicators()[made] = comm;
  ++counter("comms_made");
  ++counter("live_comms");
  *handle = is_blocking ? nullptr : made;
  if (!is_blocking) return defer(*comm, nullptr);
  wait_until([&] { return comm->is_connected || comm->error != Result::kSuccess; });
  if (comm->error == Result::kSuccess) {
    *handle = made;
  } else {
    retire(made);
  }
  return comm->error;
}

Result finish_group(std::vector<Call> calls) {
  for (const Call& each : calls) each.communicator->grouping_thread.reset();
  Result result = Result::kSuccess;
  while (!calls.empty()) {
    const auto comm = calls[0].communicator;
    const auto is_its = [&](const Call& each) { return each.communicator == comm; };
    std::vector<Call> own;
    std::ranges::copy_if(calls, std::back_inserter(own), is_its);
    std::erase_if(calls, is_its);
    if (comm->is_blocking && comm->launches_queued == 0) hang_while("connect_hangs");
    if (comm->is_closed) return kInvalidUsage;
    if (comm->error != Result::kSuccess) return comm->error;
    if (comm->is_blocking) {
      launch_group(own);
    } else {
      result = defer(*comm, [own] { launch_group(own); });
    }
  }
  return result;
}

Result submit(const Signature& signature, const void* input, void* output, nccl::Comm handle,
              CudaStream stream) {
  return call(name_of(signature.kind), [&] {
    const auto comm = find(handle);
    require_ready(*comm);
    if (comm->error != Result::kSuccess) return comm->error;
    const Call next{signature, address_of(input), address_of(output), comm,
                    &find_stream(stream, comm->device)};
    check_call(next);
    std::string name(name_of(signature.kind).substr(std::string_view("nccl").size()));
    std::ranges::transform(name, name.begin(), [](unsigned char c) { return std::tolower(c); });
    ++counter(name);
    ++counter("nccl_calls");

    const auto group = open_groups().find(std::this_thread::get_id());
    if (group == open_groups().end()) return finish_group({next});
    comm->grouping_thread = group->first;
    group->second.calls.push_back(next);
    return Result::kSuccess;
  });
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming): NCCL's own names.
// The table names its types from within this namespace.
namespace hvd::nccl {
extern "C" {

// A definition that disagrees with the table does not compile.
#define SIMGPU_DECLARE(member, symbol, result, parameters, since) \
  SIMGPU_API result symbol parameters;
HVD_NCCL_FUNCTIONS(SIMGPU_DECLARE)

SIMGPU_API Result ncclGetVersion(int* version) {
  return call(__func__, [&] {
    *version = static_cast<int>(option("nccl_version"));
    return Result::kSuccess;
  });
}

const char* ncclGetErrorString(Result result) {
  constexpr std::array kTexts{"no error",
                              "unhandled cuda error",
                              "unhandled system error",
                              "internal error",
                              "invalid argument",
                              "invalid usage",
                              "remote process exited or there was a network error",
                              "NCCL operation in progress"};
  const auto index = static_cast<std::size_t>(result);
  return index < kTexts.size() ? kTexts[index] : "unknown result code";
}

const char* ncclGetLastError(Comm /*handle*/) {
  const char* words = "";
  enter(__func__, [&] {
    require_version(kVersionWithLastError);
    words = last_error();
  });
  return words;
}

Result ncclGetUniqueId(UniqueId* id) {
  return call(__func__, [&] {
    *id = create_unique_id();
    return Result::kSuccess;
  });
}

Result ncclCommInitRank(Comm* handle, int size, UniqueId id, int rank) {
  return call(__func__, [&] { return create(handle, size, id, rank, true); });
}

SIMGPU_API Result ncclCommInitRankConfig(Comm* handle, int size, UniqueId id, int rank,
                                         Config* config) {
  return call(__func__, [&] {
    require_version(21400);
    require(config == nullptr || (config->magic == 0xcafebeef && config->size >= sizeof(Config)),
            "the configuration is not initialised");
    return create(handle, size, id, rank, config == nullptr || config->blocking != 0);
  });
}

Result ncclCommGetAsyncError(Comm handle, Result* state) {
  return call(__func__, [&] {
    const auto comm = find(handle);
    *state = comm->error;
    if (comm->error != Result::kSuccess) return Result::kSuccess;
    if (comm->is_connected && comm->polls_left > 0) --comm->polls_left;
    if (!comm->is_connected || comm->polls_left > 0) {
      *state = kInProgress;
    } else if (const auto work = std::exchange(comm->after_polls, nullptr)) {
      work();
    }
    return Result::kSuccess;
  });
}

Result ncclCommAbort(Comm handle) {
  if (handle == nullptr) return Result::kSuccess;
  return call(__func__, [&] {
    const auto comm = find(handle);
    if (!comm->is_blocking) require_one_thread(*comm);
    require(comm->polls_left == 0 || comm->calling_thread == std::this_thread::get_id() ||
                !is_version(14, 18),
            "only the thread whose call is in progress can abort it");
    ++counter("comms_aborted");
    for (const auto& send_garbage : std::exchange(comm->unstarted_launches, {})) send_garbage();
    wait_until([&] { return comm->has_sent_all(); });
    retire(handle);
    hang_while("abort_hangs");
    if (option("abort_waits") != 0) wait_for_kernels(comm);
    return Result::kSuccess;
  });
}

Result ncclCommDestroy(Comm handle) {
  if (handle == nullptr) return Result::kSuccess;
  return call(__func__, [&] {
    const auto comm = find(handle);
    require_ready(*comm);
    require(!comm->grouping_thread, "the communicator is in an open group");
    for (const auto& [stream, step] : comm->last_steps) {
      require(host_clock().at(stream->id) >= step, "the host has not waited for its work on ",
              stream->name);
    }
    ++counter("comms_destroyed");
    retire(handle);
    return Result::kSuccess;
  });
}

Result ncclGroupStart() {
  return call(__func__, [] {
    ++open_groups()[std::this_thread::get_id()].depth;
    return Result::kSuccess;
  });
}

Result ncclGroupEnd() {
  return call(__func__, [] {
    const auto group = open_groups().find(std::this_thread::get_id());
    require(group != open_groups().end(), "this thread has no open group");
    if (--group->second.depth > 0) return Result::kSuccess;
    return finish_group(std::move(open_groups().extract(group).mapped().calls));
  });
}

Result ncclAllReduce(const void* input, void* output, std::size_t count, Type type, Op op,
                     Comm comm, CudaStream stream) {
  return submit({Kind::kAllreduce, type, op, 0, count}, input, output, comm, stream);
}

Result ncclReduce(const void* input, void* output, std::size_t count, Type type, Op op, int root,
                  Comm comm, CudaStream stream) {
  return submit({Kind::kReduce, type, op, root, count}, input, output, comm, stream);
}

Result ncclReduceScatter(const void* input, void* output, std::size_t count, Type type, Op op,
                         Comm comm, CudaStream stream) {
  return submit({Kind::kReducescatter, type, op, 0, count}, input, output, comm, stream);
}

Result ncclAllGather(const void* input, void* output, std::size_t count, Type type, Comm comm,
                     CudaStream stream) {
  return submit({Kind::kAllgather, type, Op::kSum, 0, count}, input, output, comm, stream);
}

Result ncclBroadcast(const void* input, void* output, std::size_t count, Type type, int root,
                     Comm comm, CudaStream stream) {
  return submit({Kind::kBroadcast, type, Op::kSum, root, count}, input, output, comm, stream);
}

Result ncclSend(const void* input, std::size_t count, Type type, int peer, Comm comm,
                CudaStream stream) {
  return submit({Kind::kSend, type, Op::kSum, peer, count}, input, nullptr, comm, stream);
}

Result ncclRecv(void* output, std::size_t count, Type type, int peer, Comm comm,
                CudaStream stream) {
  return submit({Kind::kRecv, type, Op::kSum, peer, count}, nullptr, output, comm, stream);
}

}  // extern "C"
}  // namespace hvd::nccl
// NOLINTEND(readability-identifier-naming)
