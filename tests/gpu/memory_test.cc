// Where scratch memory comes from, and how much of it there is.
#include <atomic>
#include <catch2/catch.hpp>

#include "double/control.h"
#include "gpu_job.h"
#include "runtime/gpu/gpu_context.h"

namespace hvd::testing {
namespace {

constexpr std::size_t kMebibyte = std::size_t{1} << 20;

// A caching allocator, as the double plays one. It refuses more than `limit` bytes.
struct Framework {
  void serve(GpuRank& rank) {
    rank.runtime.gpu().gpus().set_allocator(std::make_shared<GpuAllocator>(GpuAllocator{
        [this](int device, std::size_t bytes, cuda::Stream stream) -> void* {
          ++calls;
          return bytes > limit ? nullptr : simgpu_allocate(device, bytes, stream);
        },
        [](int /*device*/, void* memory, cuda::Stream /*stream*/) { simgpu_free(memory); }}));
  }

  std::size_t limit = SIZE_MAX;
  std::atomic<int> calls = 0;
};

TEST_CASE("all scratch memory comes from the framework, and goes back to it") {
  Framework framework;
  const std::int64_t before = simgpu_counter("live_user_allocations");
  const Machines machines{.hosts = "ab", .completes_on_stream = GENERATE(false, true)};
  run_gpu_job(2, machines, [&](GpuRank& self) {
    framework.serve(self);
    const std::vector<Bytes> two(2, bytes_of(Floats{1, 1}));
    expect(GpuCall(self, {.inputs = two}).floats() == Floats{2, 2}, "fused");
    expect(GpuCall(self, {.inputs = two, .op = HVD_ADASUM}).floats() == Floats{1, 1}, "Adasum");
    expect(GpuCall(self, {Collective::kAllgather, two}).floats() == Floats(4, 1), "allgather");
    GpuCall(self, {.kind = Collective::kSend, .inputs = {two[0]}, .root = 1 - self.rank}).wait();
    if (self.rank == 0) expect(self.sum(1) == 1, "beside a joined rank");
    Operation join{.description = {.kind = Collective::kJoin}};
    self.runtime.engine().run(join);
    expect(simgpu_counter("live_allocations") == 0, "the driver was asked");
  });
  CHECK(framework.calls > 0);
  CHECK(simgpu_counter("live_user_allocations") == before);
}

TEST_CASE("a repeated step allocates nothing") {
  Framework framework;
  run_gpu_job(2, {}, [&](GpuRank& self) {
    framework.serve(self);
    for (int step = 0; step < 5; ++step) {
      GpuCall(self, {.inputs = std::vector(3, bytes_of(Floats(1000, 1)))}).wait();
    }
  });
  CHECK(framework.calls == 2);
}

TEST_CASE("fused allgathers need no more scratch memory than the fusion threshold") {
  Framework framework{.limit = kMebibyte};
  run_gpu_job(2, {.tuning = {.fusion_threshold = kMebibyte}}, [&](GpuRank& self) {
    framework.serve(self);
    const auto part = [](int rank, std::size_t tensor) {
      const std::size_t rows = tensor == 3 ? kMebibyte / 2 : 40'000 + (rank * 1000);
      return Floats(rows, static_cast<float>((10 * tensor) + rank));
    };
    GpuCall::Spec spec{Collective::kAllgather};
    std::vector<Bytes> expected;
    for (std::size_t tensor = 0; tensor < 9; ++tensor) {
      spec.inputs.push_back(bytes_of(part(self.rank, tensor)));
      Floats whole = part(0, tensor);
      std::ranges::copy(part(1, tensor), std::back_inserter(whole));
      expected.push_back(bytes_of(whole));
    }
    expect(GpuCall(self, spec).results() == expected, "wrong");
  });
  // Each rank launches four batches: three tensors, the large one alone, three more, and two.
  CHECK(simgpu_counter("nccl_launches") == 2 * 4);
}

TEST_CASE("a framework that has no memory left fails the job, and is named") {
  Framework framework{.limit = 0};
  run_gpu_job(2, {}, [&](GpuRank& self) {
    if (self.rank == 1) framework.serve(self);
    GpuCall call(self, {.inputs = std::vector(2, bytes_of(Floats{1}))});
    const std::string message = error_of([&] { call.wait(); }).what();
    expect(message.ends_with("on GPU 1: the framework has no memory left"), message);
  });
}

}  // namespace
}  // namespace hvd::testing
