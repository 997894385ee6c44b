// Tests that the simulated GPU behaves like the driver and NCCL, and catches each kind of mistake.
#include <dlfcn.h>
#include <unistd.h>

#include <array>
#include <catch2/catch.hpp>
#include <cerrno>
#include <chrono>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "backends/gpu/kernels/adasum.h"
#include "backends/gpu/nccl_api.h"
#include "double/communicator.h"
#include "double/control.h"

namespace hvd {
namespace {

using nccl::Op;
using nccl::Result;
using simgpu::kInProgress;
using Floats = std::vector<float>;
constexpr auto kFloat = nccl::Type::kFloat32;
constexpr const char* kPtx = ".version 4.2 .target sm_50 .entry hvd_pack( .entry hvd_adasum(";

cuda::Address address(const void* memory) { return reinterpret_cast<cuda::Address>(memory); }
void pause_briefly() { std::this_thread::sleep_for(std::chrono::milliseconds(20)); }

template <typename T = float>
T* put(const std::vector<T>& values, int device = 0, void* stream = nullptr) {
  void* memory = simgpu_allocate(device, values.size() * sizeof(T), stream);
  simgpu_write(memory, values.data(), values.size() * sizeof(T), stream);
  return static_cast<T*>(memory);
}

template <typename T>
std::vector<T> get(const T* memory, std::size_t count, void* stream = nullptr) {
  std::vector<T> values(count);
  simgpu_read(values.data(), memory, count * sizeof(T), stream);
  return values;
}

// Device 0 is current. A test fails if it leaves a violation that it did not expect.
class Double {
 public:
  Double() {
    void* library = dlopen(SIMULATED_GPU_PATH, RTLD_NOW);
#define HVD_FIND(table, member, symbol) \
  (table).member = reinterpret_cast<decltype((table).member)>(dlsym(library, #symbol));
#define HVD_FIND_CUDA(member, symbol, ...) HVD_FIND(cu, member, symbol)
#define HVD_FIND_NCCL(member, symbol, ...) HVD_FIND(nc, member, symbol)
    HVD_CUDA_FUNCTIONS(HVD_FIND_CUDA)
    HVD_NCCL_FUNCTIONS(HVD_FIND_NCCL)
    HVD_FIND(*this, init_rank_config, ncclCommInitRankConfig)
    simgpu_reset();
    simgpu_set_option("record_only", 1);
    cu.init(0);
    enter(0);
    cu.create_stream(&own, cuda::kStreamNonBlocking, 0);
    cu.create_event(&event, cuda::kEventDisableTiming);
  }
  ~Double() {
    CHECK(take_violations().empty());
    for (nccl::Comm comm : comms) nc.abort(comm);
    cu.destroy_event(event);
    cu.destroy_stream(own);
    leave(0);
    simgpu_reset();
  }

  void enter(int device) const {
    cuda::Context context = nullptr;
    cu.retain_context(&context, device);
    cu.push_context(context);
  }
  void leave(int device) const {
    cu.pop_context(nullptr);
    cu.release_context(device);
  }
  void order(cuda::Stream first, cuda::Stream second) const {
    cu.record_event(event, first);
    cu.wait_for_event(second, event, 0);
  }

  std::string take_violations() {
    std::string all;
    for (; seen_ < simgpu_violation_count(); ++seen_) all += simgpu_violation(seen_);
    return all;
  }
  void expect(const std::string& words) { CHECK_THAT(take_violations(), Catch::Contains(words)); }

  // Adds a blocking communicator to `comms` for each rank.
  void connect(const std::vector<int>& devices) {
    nccl::UniqueId id;
    nc.get_unique_id(&id);
    const std::size_t first = comms.size();
    const int size = static_cast<int>(devices.size());
    comms.resize(first + size);
    std::vector<std::jthread> ranks;
    ranks.reserve(size);
    for (int rank = 0; rank < size; ++rank) {
      ranks.emplace_back([&, rank] {
        enter(devices[rank]);
        nc.init_rank(&comms[first + rank], size, id, rank);
        leave(devices[rank]);
      });
    }
  }
  nccl::Comm start_non_blocking(int size) {
    nccl::UniqueId id;
    simgpu::Config config;
    nc.get_unique_id(&id);
    init_rank_config(&comms.emplace_back(), size, id, 0, &config);
    return comms.back();
  }
  Result poll_while(nccl::Comm comm, Result state) const {
    Result next = state;
    for (nc.get_async_error(comm, &next); next == state; nc.get_async_error(comm, &next)) {
      pause_briefly();
    }
    return next;
  }
  // Runs an allreduce on the rank's default stream.
  Result sum(int rank, float* data, std::size_t count, std::size_t first = 0) const {
    return nc.allreduce(data, data, count, kFloat, Op::kSum, comms[first + rank], nullptr);
  }
  template <typename Arguments>
  void launch(const char* name, Arguments arguments, unsigned threads = kernels::kBlockThreads) {
    cuda::Module module = nullptr;
    cuda::Function function = nullptr;
    cu.load_module(&module, kPtx);
    cu.get_function(&function, module, name);
    void* parameter = &arguments;
    cu.launch(function, 1, 1, 1, threads, 1, 1, 0, nullptr, &parameter, nullptr);
  }

  cuda::Api cu;
  nccl::Api nc;
  Result (*init_rank_config)(nccl::Comm*, int, nccl::UniqueId, int, simgpu::Config*) = nullptr;
  cuda::Stream own = nullptr;
  cuda::Event event = nullptr;
  std::vector<nccl::Comm> comms;

 private:
  int seen_ = 0;
};

TEST_CASE_METHOD(Double, "the host cannot read simulated device memory", "[double]") {
  std::array<int, 2> ends{};
  REQUIRE(pipe(ends.data()) == 0);
  CHECK(write(ends[1], put({1}), 4) == -1);
  CHECK(errno == EFAULT);
  for (const int end : ends) close(end);
  CHECK(get(static_cast<float*>(simgpu_allocate(0, 4, nullptr)), 1) != Floats{0});
}

TEST_CASE_METHOD(Double, "the double finds each missing event wait, every time", "[double]") {
  const std::string ignored = GENERATE("", "ignore_library_waits", "ignore_user_waits");
  float* input = put({1, 2});
  float* output = put({0, 0});
  if (!ignored.empty()) simgpu_set_option(ignored.c_str(), 1);
  pause_briefly();  // Work that happens to have run is still unordered.
  order(nullptr, own);
  cu.copy(address(output), address(input), 8, own);
  order(own, nullptr);
  const Floats result = get(output, 2);
  if (ignored.empty()) CHECK(result == Floats{1, 2});
  if (ignored == "ignore_library_waits") expect("a copy on library stream");
  if (ignored == "ignore_user_waits") expect("is not ordered after a copy");
}

TEST_CASE_METHOD(Double, "the double checks the lifetime of memory", "[double]") {
  float* input = put({1});
  cuda::Address scratch = 0;
  cu.allocate_async(&scratch, 4, own);
  order(nullptr, own);
  SECTION("a use before the allocation") {
    cu.copy(scratch, address(input), 4, nullptr);
    expect("not ordered after the allocation");
    order(nullptr, own);
  }
  SECTION("an early free") {
    cu.copy(scratch, address(input), 4, own);
    simgpu_free(input);
    expect("the free on the default stream of device 0 is not ordered after a copy");
  }
  SECTION("a recorded stream makes the free safe, but not a later use") {
    cu.copy(scratch, address(input), 4, own);
    simgpu_record_stream(input, own);
    simgpu_free(input);
    CHECK(take_violations().empty());
    cu.copy(scratch, address(input), 4, own);
    expect("has been freed");
  }
  cu.free_async(scratch, own);
}

TEST_CASE_METHOD(Double, "the double checks bounds, devices and contexts", "[double]") {
  const float value = 1;
  CHECK(cu.upload(address(put({1})) + 1, &value, 4, nullptr) != cuda::kSuccess);
  expect("out of the bounds");
  cu.upload(address(put({1}, 1)), &value, 4, nullptr);
  expect("memory of device 1 is used on device 0");
  cu.upload(address(&value), &value, 4, nullptr);
  expect("is not device memory");
  enter(1);
  cu.record_event(event, own);
  leave(1);
  expect("is used for device 1");
  std::jthread([&] { cu.record_event(event, own); }).join();
  expect("no current context");
}

TEST_CASE_METHOD(Double, "only pinned memory is copied late", "[double]") {
  void* memory = nullptr;
  cu.allocate_pinned(&memory, 4, 0);
  auto& pinned = *static_cast<float*>(memory);
  float pageable = 1;
  pinned = 1;
  float* target = put({0, 0});
  simgpu_hold(0, nullptr);
  cu.upload(address(target), &pageable, 4, nullptr);
  cu.upload(address(target + 1), &pinned, 4, nullptr);
  pinned = pageable = 2;
  CHECK(get(put({3}, 0, own), 1, own) == Floats{3});
  CHECK(simgpu_is_idle(0, nullptr) == 0);
  simgpu_release(0, nullptr);
  CHECK(get(target, 2) == Floats{1, 2});
  cu.download(&pageable, address(target), 4, nullptr);
  CHECK(pageable == 1);
  CHECK(simgpu_counter("host_waits") == 1);
  cu.free_pinned(memory);
  CHECK(simgpu_counter("device_syncs") == 1);
}

TEST_CASE_METHOD(Double, "the double runs the kernels, and checks their launches", "[double]") {
  float* flat = put({0, 0, 0});
  kernels::PackArguments batch{.flat = address(flat),
                               .factor = 2,
                               .tensor_count = 3,
                               .format = kernels::Format::kFloat32,
                               .tensors = {address(put({1, 2})), 0, address(put({3}))},
                               .ends = {2, 2, 3}};
  launch("hvd_pack", batch);
  CHECK(get(flat, 3) == Floats{2, 4, 6});
  CHECK(simgpu_counter("pack_launches") == 1);
  launch("hvd_pack", batch, 128);
  expect("a block of 128");
  batch.tensors[0] += 2;
  launch("hvd_pack", batch);
  expect("not aligned");

  double* sums = put<double>({0, 0, 0});
  launch("hvd_adasum", kernels::AdasumArguments{.lanes = 1,
                                                .count = 2,
                                                .a = address(put({1, 2})),
                                                .b = address(put({3, 4})),
                                                .sums = address(sums)});
  CHECK(get(sums, 3) == std::vector<double>{11, 5, 25});
  cuda::Module module = nullptr;
  cu.load_module(&module, "a binary");
  expect("not PTX");
}

TEST_CASE_METHOD(Double, "the simulated NCCL computes every operation", "[double]") {
  connect({0, 1});
  std::array<float*, 2> results{};
  for (const int rank : {0, 1}) {
    const float* input = put(rank == 0 ? Floats{1, 8} : Floats{3, 2}, rank);
    float* to = results[rank] = put(Floats(15), rank);
    nccl::Comm comm = comms[rank];
    nc.allreduce(input, to, 2, kFloat, Op::kAverage, comm, nullptr);
    nc.reducescatter(input, to + 2, 1, kFloat, Op::kProduct, comm, nullptr);
    nc.allgather(input, to + 3, 2, kFloat, comm, nullptr);
    nc.group_start();
    nc.broadcast(rank == 1 ? input : nullptr, to + 7, 2, kFloat, 1, comm, nullptr);
    nc.reduce(input, rank == 0 ? to + 9 : nullptr, 2, kFloat, Op::kMax, 0, comm, nullptr);
    nc.group_end();
    nc.group_start();
    for (const int peer : {0, 1}) {
      nc.send(input, 2, kFloat, peer, comm, nullptr);
      nc.receive(to + 11 + (2 * peer), 2, kFloat, peer, comm, nullptr);
    }
    nc.group_end();
  }
  CHECK(get(results[0], 15) == Floats{2, 5, 3, 1, 8, 3, 2, 3, 2, 3, 8, 1, 8, 3, 2});
  CHECK(get(results[1], 15) == Floats{2, 5, 16, 1, 8, 3, 2, 3, 2, 0, 0, 1, 8, 3, 2});
  CHECK(simgpu_counter("nccl_calls") == 18);
  CHECK(simgpu_counter("nccl_launches") == 10);
}

TEST_CASE_METHOD(Double, "the simulated NCCL moves more than a socket holds", "[double]") {
  connect({0, 1, 2});
  constexpr std::size_t kCount = 1 << 21;
  std::array<float*, 3> data{};
  for (const int rank : {0, 1, 2}) {
    data[rank] = put(Floats(kCount, static_cast<float>(rank + 1)), rank);
    sum(rank, data[rank], kCount);
  }
  for (float* result : data) {
    CHECK((get(result, kCount) == Floats(kCount, 6)));
    simgpu_free(result);
  }
}

TEST_CASE_METHOD(Double, "the simulated NCCL catches ranks that disagree", "[double]") {
  connect({0, 1});
  sum(0, put({1, 2}), 2);
  float* data = put({1, 2}, 1);
  SECTION("count") { sum(1, data, 1); }
  SECTION("type") { nc.allreduce(data, data, 2, nccl::Type::kInt32, Op::kSum, comms[1], nullptr); }
  SECTION("op") { nc.allreduce(data, data, 2, kFloat, Op::kMin, comms[1], nullptr); }
  SECTION("kind") { nc.broadcast(data, data, 2, kFloat, 0, comms[1], nullptr); }
  for (nccl::Comm comm : comms) poll_while(comm, Result::kSuccess);
  expect("ranks disagree");
}

TEST_CASE_METHOD(Double, "the simulated NCCL catches a deadlock of two communicators", "[double]") {
  connect({0, 1});
  connect({0, 1});
  simgpu_set_option("watchdog_ms", 50);
  sum(0, put({1}), 1);
  sum(0, put({1}), 1, 2);
  sum(1, put({1}, 1), 1, 2);
  sum(1, put({1}, 1), 1);
  poll_while(comms[0], Result::kSuccess);
  poll_while(comms[3], Result::kSuccess);
  expect("launch in another order");
  nc.abort(std::exchange(comms[2], nullptr));
  expect("abort all communicators at once");
  simgpu_set_option("watchdog_ms", 60000);
  std::vector<std::jthread> aborts;
  for (nccl::Comm comm : std::exchange(comms, {})) aborts.emplace_back(nc.abort, comm);
}

TEST_CASE_METHOD(Double, "the simulated NCCL refuses two ranks on one device", "[double]") {
  connect({1, 1});
  CHECK(comms == std::vector<nccl::Comm>(2));
  expect("duplicate GPU");
}

TEST_CASE_METHOD(Double, "the simulated NCCL catches misuse of a communicator", "[double]") {
  connect({0});
  float* data = put({1, 2, 3});
  nc.allreduce(data, data + 1, 2, kFloat, Op::kSum, comms[0], nullptr);
  expect("overlap");
  nc.group_start();
  sum(0, data, 3);
  std::jthread([&] { sum(0, data, 3); }).join();
  nc.group_end();
  expect("two threads");
  nc.destroy(comms[0]);
  expect("has not waited for its work");
  simgpu_synchronize(0, nullptr);
  CHECK(nc.destroy(comms[0]) == Result::kSuccess);
  sum(0, data, 3);
  expect("aborted or destroyed");
  comms.clear();
  simgpu_set_option("nccl_version", 21003);
  nc.get_last_error(nullptr);
  expect("NCCL 21003 lacks it");
}

TEST_CASE_METHOD(Double, "work whose peer has gone hangs until it is aborted", "[double]") {
  connect({0, 1});
  sum(0, put({1}), 1);
  nc.abort(std::exchange(comms[1], nullptr));
  pause_briefly();
  SECTION("with NCCL's own error") {
    simgpu_set_option("remote_errors", 1);
    CHECK(poll_while(comms[0], Result::kSuccess) == Result::kRemoteError);
  }
  SECTION("with an error on demand") {
    simgpu_raise_nccl_error("the cable is out");
    CHECK(poll_while(comms[0], Result::kSuccess) == Result::kSystemError);
    CHECK(nc.get_last_error(nullptr) == std::string("the cable is out"));
  }
  CHECK(simgpu_is_idle(0, nullptr) == 0);
  nc.abort(std::exchange(comms[0], nullptr));
  CHECK(simgpu_is_idle(0, nullptr) == 1);
}

TEST_CASE_METHOD(Double, "a non-blocking communicator queues work only once polled", "[double]") {
  nccl::Comm comm = start_non_blocking(1);
  float* data = put({1});
  sum(0, data, 1);
  expect("still in progress");
  CHECK(poll_while(comm, kInProgress) == Result::kSuccess);
  CHECK(sum(0, data, 1) == kInProgress);
  CHECK(simgpu_counter("nccl_launches") == 0);
  CHECK(poll_while(comm, kInProgress) == Result::kSuccess);
  CHECK(simgpu_counter("nccl_launches") == 1);
}

TEST_CASE_METHOD(Double, "non-blocking communicators have the bugs of their NCCL versions",
                 "[double]") {
  const int minor = GENERATE(14, 18, 19, 23, 24, 25, 26);
  simgpu_set_option("nccl_version", 20000 + (100 * minor));
  const auto expect_if = [&](bool is_faulty, const std::string& words) {
    if (is_faulty) expect(words);
  };
  SECTION("a thread uses a second one") {
    std::jthread([&] {
      enter(0);
      for (int count = 0; count < 2; ++count) {
        nccl::Comm comm = start_non_blocking(1);
        poll_while(comm, kInProgress);
        sum(count, put({1}), 1);
        poll_while(comm, kInProgress);
      }
      leave(0);
    }).join();
    expect_if(minor >= 19 && minor <= 25, "a second non-blocking communicator");
  }
  SECTION("it is made on another device than the first") {
    enter(1);
    start_non_blocking(1);
    leave(1);
    expect_if(minor <= 23, "makes a context on GPU 0");
  }
  SECTION("another thread aborts its set-up") {
    std::jthread(nc.abort, start_non_blocking(2)).join();
    expect_if(minor <= 18, "only the thread whose call is in progress");
    if (minor > 18) comms.clear();
  }
}

TEST_CASE_METHOD(Double, "an aborted kernel makes its peer's kernel finish with garbage",
                 "[double]") {
  connect({0, 1});
  float* data = put({1});
  sum(0, data, 1);
  simgpu_hold(1, nullptr);
  sum(1, put({1}, 1), 1);
  simgpu_set_option("abort_waits", 0);
  nc.abort(std::exchange(comms[1], nullptr));
  simgpu_release(1, nullptr);
  CHECK(get(data, 1).front() > 1e20);
  Result state{};
  nc.get_async_error(comms[0], &state);
  CHECK(state == Result::kSuccess);
}

TEST_CASE_METHOD(Double, "a set-up that lacks a rank can be aborted", "[double]") {
  simgpu_set_option("setup_delay_ms", GENERATE(0, -1));
  nccl::Comm comm = start_non_blocking(2);
  for (int poll = 0; poll < 4; ++poll) {
    pause_briefly();
    Result state{};
    nc.get_async_error(comm, &state);
    CHECK(state == kInProgress);
  }
  CHECK(nc.abort(std::exchange(comms[0], nullptr)) == Result::kSuccess);
}

TEST_CASE_METHOD(Double, "the double simulates an unusable driver", "[double]") {
  cuda::Module module = nullptr;
  simgpu_set_option("module_error", 222);
  CHECK(cu.load_module(&module, kPtx) == 222);
  cuda::Address memory = 0;
  simgpu_set_option("memory_pools", 0);
  CHECK(cu.allocate_async(&memory, 4, own) == 801);
  simgpu_set_option("devices", 0);
  CHECK(cu.init(0) == 100);
  simgpu_set_option("init_error", cuda::kStubLibrary);
  CHECK(cu.init(0) == cuda::kStubLibrary);
}

}  // namespace
}  // namespace hvd
