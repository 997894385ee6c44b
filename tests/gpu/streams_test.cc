// Tests how GPU work is ordered, and how few launches it takes.
#include <catch2/catch.hpp>
#include <list>

#include "double/control.h"
#include "gpu_job.h"
#include "runtime/gpu/gpu_context.h"

namespace hvd::testing {
namespace {

// Counts the calls that one of two ranks makes during `action`, after both have connected.
std::map<std::string, std::int64_t> count_calls(const std::function<void(GpuRank&)>& action) {
  std::map<std::string, std::int64_t> counts;
  const auto on_rank_zero_alone = [](GpuRank& self, const std::function<void()>& step) {
    self.barrier();
    if (self.rank == 0) step();
    self.barrier();
  };
  run_gpu_job(2, {}, [&](GpuRank& self) {
    self.sum(1);
    on_rank_zero_alone(self, simgpu_reset_counters);
    action(self);
    on_rank_zero_alone(self, [&] {
      for (const char* name : {"pack_launches", "nccl_calls", "unpack_launches", "copies",
                               "uploads", "downloads", "host_waits", "device_syncs"}) {
        if (simgpu_counter(name) > 0) counts[name] = simgpu_counter(name) / 2;
      }
    });
  });
  return counts;
}

TEST_CASE("200 small gradients take one pack launch, one NCCL call and one unpack launch") {
  const auto counts = count_calls([](GpuRank& self) {
    std::list<GpuCall> calls;
    for (int index = 0; index < 200; ++index) {
      calls.emplace_back(self,
                         GpuCall::Spec{.inputs = {bytes_of(Floats(index + 1, 1.0F + self.rank))},
                                       .op = HVD_AVERAGE,
                                       .prescale = 2,
                                       .name = std::to_string(index),
                                       .is_in_place = true,
                                       .wait_follows = true});
    }
    for (int index = 0; GpuCall & call : calls)
      expect(call.floats() == Floats(++index, 3), "wrong");
  });
  CHECK(counts ==
        decltype(counts){{"pack_launches", 1}, {"nccl_calls", 1}, {"unpack_launches", 1}});
}

TEST_CASE("a large tensor goes to NCCL in place, even beside small ones") {
  const auto counts = count_calls([](GpuRank& self) {
    const Floats large(std::size_t{2} << 20, 1);
    GpuCall call(self, {.inputs = {bytes_of(large), bytes_of(Floats{1})}, .is_in_place = true});
    expect(call.floats() == Floats(large.size(), 2), "wrong");
  });
  CHECK(counts == decltype(counts){{"nccl_calls", 2}});
}

TEST_CASE("more tensors than one launch can list are still one NCCL call") {
  const auto counts = count_calls([](GpuRank& self) {
    const std::vector<Bytes> inputs(700, bytes_of(std::vector<std::int16_t>{1, -2, 3}));
    GpuCall call(self, {.inputs = inputs, .type = DataType::kInt16});
    expect(call.results() == std::vector(700, bytes_of(std::vector<std::int16_t>{2, -4, 6})),
           "wrong");
  });
  CHECK(counts ==
        decltype(counts){{"pack_launches", 3}, {"nccl_calls", 1}, {"unpack_launches", 3}});
}

TEST_CASE("with async completion, an operation finishes before its input is even computed") {
  run_gpu_job(2, {.completes_on_stream = true}, [](GpuRank& self) {
    self.sum(1);
    simgpu_hold(self.device, self.stream);
    GpuCall call(self, {.inputs = {bytes_of(Floats{1}), bytes_of(Floats{2})}});
    call.wait();
    simgpu_release(self.device, self.stream);
    expect(call.floats() == Floats{2}, "wrong");
  });
}

TEST_CASE("a process set whose GPU work is held up does not hold up another") {
  const Machines machines = GENERATE(Machines{}, Machines{.has_nccl = false});
  run_gpu_job(3, machines, [](GpuRank& self) {
    const int pair = self.runtime.process_sets().add({0, 1});
    std::optional<GpuCall> held;
    void* held_stream = self.stream;
    self.sum(1);
    if (self.rank < 2) {
      self.sum(1, pair);
      self.sum(1, pair);
      simgpu_hold(self.device, held_stream);
      held.emplace(self, GpuCall::Spec{.inputs = {bytes_of(Floats{1})}, .process_set = pair});
      self.use_device(self.device);
    }
    for (int step = 0; step < 20; ++step) expect(self.sum(1) == 3, "the other set is wrong");
    simgpu_release(self.device, held_stream);
    if (held) expect(held->floats() == Floats{2}, "the held set is wrong");
  });
}

TEST_CASE("the stream that programs are shown follows the work of every process set") {
  const bool is_asked_for_first = GENERATE(false, true);
  run_gpu_job(2, {.completes_on_stream = true}, [&](GpuRank& self) {
    Gpu& gpu = self.runtime.gpu().gpus().open(self.device);
    if (is_asked_for_first) gpu.public_stream();
    const int alone = self.runtime.process_sets().add({0});
    if (self.rank != 0) return;
    for (const int set : {alone, alone}) {
      GpuCall call(self, {.inputs = {bytes_of(Floats{1})},
                          .prescale = 3,
                          .process_set = set,
                          .is_in_place = true});
      call.wait();
      float value = 0;
      simgpu_read(&value, call.input(0), sizeof(value), gpu.public_stream());
      expect(value == 3, "wrong");
    }
  });
}

TEST_CASE("a repeated step is launched with no wait for more operations") {
  // Nobody waits for the second step, and the timer would take an hour.
  run_gpu_job(2, {.tuning = {.gather_time = std::chrono::hours(1)}}, [](GpuRank& self) {
    for (int step = 0; step < 2; ++step) {
      const std::int64_t before = simgpu_counter("allreduce");
      self.barrier();
      std::list<GpuCall> calls;
      for (const char* name : {"a", "b", "c"}) {
        calls.emplace_back(self, GpuCall::Spec{.inputs = {bytes_of(Floats{1})}, .name = name});
      }
      if (step == 1) await_counter("allreduce", before + 2);
      for (GpuCall& call : calls) expect(call.floats() == Floats{2}, "wrong");
    }
  });
}

TEST_CASE("without either event wait, the double finds the race") {
  Machines machines = GENERATE(Machines{}, Machines{.has_nccl = false});
  const std::string missing = GENERATE("ignore_library_waits", "ignore_user_waits");
  machines.options = {{"record_only", 1}, {missing, 1}};
  machines.completes_on_stream = true;
  run_gpu_job(1, machines, [](GpuRank& self) { self.sum(1); });
  CHECK(simgpu_violation_count() > 0);
  simgpu_reset();
}

TEST_CASE("a buffer that is freed before the stream has passed it is found") {
  run_gpu_job(1, {.options = {{"record_only", 1}}}, [](GpuRank& self) {
    void* memory = simgpu_allocate(self.device, sizeof(float), self.stream);
    const std::int64_t count = 1;
    const hvd_tensor tensor{memory,      memory,          &count,      1,
                            HVD_FLOAT32, HVD_DEVICE_CUDA, self.device, self.stream};
    Operation operation;
    read_operation({Collective::kAllreduce, &tensor, 1}, self.runtime.process_sets().world(),
                   self.runtime.gpu(), operation);
    self.runtime.engine().run(operation);
    simgpu_free(memory);
    self.runtime.gpu().synchronize();
  });
  CHECK(simgpu_violation_count() > 0);
  simgpu_reset();
}

}  // namespace
}  // namespace hvd::testing
