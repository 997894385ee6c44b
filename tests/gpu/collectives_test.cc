// Every operation on GPU tensors, through a whole runtime, on each kind of machine.
#include <catch2/catch.hpp>
#include <cmath>
#include <list>

#include "double/control.h"
#include "gpu_job.h"

namespace hvd::testing {
namespace {

using enum Collective;

hvd_reduce_op code_of(ReduceOp op) {
  constexpr std::array kCodes{HVD_AVERAGE, HVD_SUM, HVD_MIN, HVD_MAX, HVD_PRODUCT};
  return kCodes.at(static_cast<std::size_t>(op));
}

void expect_floats(GpuCall&& call, const Floats& expected) {
  expect_equal(call.results().front(), bytes_of(expected), "the result");
}

void join(GpuRank& self) {
  Operation operation{.description = {.kind = kJoin}};
  self.runtime.engine().run(operation);
}

TEST_CASE("allreduce on GPUs gives the plain loop's result for every type and operation") {
  const Machines machines = any_machines();
  const int size = GENERATE(1, 2, 3);
  run_gpu_job(size, machines, [&](GpuRank& self) {
    for (const DataType type : all_types()) {
      std::list<std::pair<GpuCall, std::vector<Bytes>>> calls;
      for (const Reduction& how : all_reductions(type, size)) {
        if (type == DataType::kBool && how.prescale != 1) continue;
        // NCCL's own average rounds each third, so only halves are exact.
        if (how.divisor == 3 && machines.options.contains("module_error")) continue;
        GpuCall::Spec spec{.type = type,
                           .op = code_of(how.op),
                           .prescale = how.prescale,
                           .postscale = how.postscale,
                           .is_in_place = (calls.size() + self.rank) % 2 == 0};
        std::vector<Bytes> expected;
        // Some of these tensors are reduced alone, and some are fused.
        for (const std::size_t count : how.op == ReduceOp::kMax
                                           ? std::vector<std::size_t>{9}
                                           : std::vector<std::size_t>{7, 0, 33}) {
          const std::vector<Bytes> inputs = exact_inputs(how, size, count);
          spec.inputs.push_back(inputs[self.rank]);
          expected.push_back(reduce_plainly(inputs, how));
        }
        calls.emplace_back(std::piecewise_construct, std::tie(self, spec), std::tie(expected));
      }
      for (auto& [call, expected] : calls) {
        expect(call.results() == expected, std::string(name_of(type)) + " is wrong");
      }
    }
  });
  CHECK((simgpu_counter("nccl_calls") == 0) ==
        (machines.stages() && !(machines.share_a_gpu && size == 1)));
  CHECK(simgpu_counter("comms_aborted") + simgpu_counter("live_comms") == 0);
}

TEST_CASE("the other collectives on GPUs are right, with uneven rows too") {
  run_gpu_job(3, any_machines(), [](GpuRank& self) {
    const auto own = static_cast<float>(self.rank);
    const Bytes rows = bytes_of(Floats(self.rank, own));
    GpuCall gathered(self, {kAllgather, {rows, bytes_of(Floats{own})}});
    expect(gathered.results() == std::vector{bytes_of(Floats{1, 2, 2}), bytes_of(Floats{0, 1, 2})},
           "allgather");
    expect_floats({self, {.kind = kBroadcast, .inputs = {bytes_of(Floats{own, 5})}, .root = 2}},
                  {2, 5});
    const std::vector<Floats> shares{{1, 2}, {3}, {4}};
    expect_floats({self,
                   {.kind = kReducescatter,
                    .inputs = {bytes_of(Floats{own, own + 1, own + 2, own + 3})},
                    .op = HVD_AVERAGE}},
                  shares[self.rank]);
    const std::vector<Floats> dealt{{}, {0, 10, 20}, {1, 2, 11, 12, 21, 22}};
    expect_floats({self,
                   {.kind = kAlltoall,
                    .inputs = {bytes_of(Floats{10 * own, 10 * own + 1, 10 * own + 2})},
                    .send_rows = {0, 1, 2}}},
                  dealt[self.rank]);
    // (1 + 2i)^3, and three times 1 + 2i.
    const std::vector<Bytes> complex{bytes_of(Floats{1, 2})};
    expect_floats({self, {kAllreduce, complex, DataType::kComplex64, HVD_PRODUCT}}, {-11, -2});
    expect_floats({self, {kAllreduce, complex, DataType::kComplex64, HVD_SUM}}, {3, 6});
  });
}

TEST_CASE("Adasum on GPUs is the mean within each host, and Adasum between them") {
  Machines machines = any_machines();
  machines.hosts = GENERATE("aaa", "aba", "abcd");
  const int size = static_cast<int>(machines.hosts.size());
  constexpr std::size_t kCount = 70'001;  // Enough for two folds.
  std::vector<std::vector<double>> means(*std::ranges::max_element(machines.hosts) - 'a' + 1,
                                         std::vector<double>(kCount));
  for (int rank = 0; rank < size; ++rank) {
    const auto values =
        decode_floats(DataType::kFloat32, noisy_floats(DataType::kFloat32, kCount, rank % 3));
    const auto neighbours =
        static_cast<double>(std::ranges::count(machines.hosts, machines.hosts[rank]));
    for (std::size_t at = 0; at < kCount; ++at)
      means[machines.hosts[rank] - 'a'][at] += values[at] / neighbours;
  }
  const std::vector<double> expected = adasum_plainly(means);
  std::vector<Floats> results(size);
  run_gpu_job(size, machines, [&](GpuRank& self) {
    const Bytes input = noisy_floats(DataType::kFloat32, kCount, self.rank % 3);
    results[self.rank] =
        GpuCall(self, {.inputs = {input, bytes_of(Floats{0, 0})}, .op = HVD_ADASUM}).floats();
  });
  CHECK(std::ranges::count(results, results[0]) == size);
  CHECK(std::ranges::equal(results[0], expected,
                           [](double a, double b) { return std::abs(a - b) < 1e-5; }));
}

TEST_CASE("a joined rank takes part on its GPU, or on the host if it has never used one") {
  const Machines machines = any_machines();
  const bool has_used_one = GENERATE(true, false);
  run_gpu_job(3, machines, [&](GpuRank& self) {
    if (has_used_one) expect(self.sum(1) == 3, "before");
    if (self.rank != 1) {
      const std::vector<Bytes> input{bytes_of(Floats{4.0F + static_cast<float>(self.rank)})};
      expect_floats({self, {.inputs = input}}, {10});
      expect_floats({self, {.inputs = input, .op = HVD_MIN}}, {4});
      expect_floats({self, {.inputs = input, .op = HVD_PRODUCT, .prescale = 2}}, {96});
    }
    join(self);
    expect(self.sum(1) == 3, "after");
  });
}

TEST_CASE("each choice of devices gets one communicator, whichever ranks change theirs") {
  run_gpu_job(2, {}, [](GpuRank& self) {
    for (int step = 0; step < 3; ++step) {
      self.use_device(self.rank);
      GpuCall first(self, {.inputs = {bytes_of(Floats{1})}, .wait_follows = true});
      self.use_device(self.rank == 0 ? 0 : 2);
      GpuCall second(self, {.inputs = {bytes_of(Floats{2})}, .wait_follows = true});
      expect(second.floats() == Floats{4} && first.floats() == Floats{2}, "a sum is wrong");
    }
  });
  CHECK(simgpu_counter("comms_made") == 2 * 2);
}

TEST_CASE("a GPU tensor does not match a CPU tensor, and the job goes on") {
  run_gpu_job(2, {}, [](GpuRank& self) {
    float value = 1;
    auto* memory = reinterpret_cast<std::byte*>(&value);
    Operation on_host{.description = {.kind = kAllreduce, .tensors = {{DataType::kFloat32, {1}}}},
                      .buffers = {{memory, memory, sizeof(value)}}};
    const Error error = error_of([&] {
      self.rank == 0 ? self.runtime.engine().run(on_host) : static_cast<void>(self.sum(1));
    });
    expect(std::string(error.what()).starts_with("Mismatched CPU/GPU device selection"),
           error.what());
    expect(self.sum(1) == 2, "afterwards");
  });
}

TEST_CASE("GPU tensors go round a ring, whether or not their receives are already posted") {
  const Machines machines = any_machines();
  run_gpu_job(3, machines, [](GpuRank& self) {
    const int next = (self.rank + 1) % 3;
    const int previous = (self.rank + 2) % 3;
    const auto message = [](int rank, float step) {
      return Floats{static_cast<float>(rank), step};
    };
    const auto send = [&](int to, float step) {
      GpuCall(self, {.kind = kSend, .inputs = {bytes_of(message(self.rank, step))}, .root = to})
          .wait();
    };
    const GpuCall::Spec receive{
        .kind = kReceive, .inputs = {Bytes(8)}, .root = previous, .is_in_place = true};
    for (const float step : {0, 1, 2}) {
      send(next, step);
      expect(self.sum(1) == 3, "between");
      expect_floats({self, receive}, message(previous, step));
    }
    GpuCall waiting(self, receive);
    expect(self.sum(1) == 3, "between");
    send(next, 3);
    expect(waiting.floats() == message(previous, 3), "one that waited");
    send(self.rank, 4);
    expect_floats({self, {.kind = kReceive, .inputs = {Bytes(8)}, .root = self.rank}},
                  message(self.rank, 4));
  });
  CHECK((simgpu_counter("send") > 0) == !machines.stages());
}

TEST_CASE("process sets that overlap launch in one order, whatever order they are started in") {
  run_gpu_job(3, {}, [](GpuRank& self) {
    std::vector<int> sets{0};
    for (const std::vector<int>& ranks : {std::vector{0, 1}, {1, 2}, {0, 2}}) {
      const int id = self.runtime.process_sets().add(ranks);
      if (std::ranges::count(ranks, self.rank) > 0) sets.push_back(id);
    }
    run_ranks(3, [&](int thread) {
      for (int step = 0; step < 30; ++step) {
        expect(self.sum(1, sets[thread]) == (thread == 0 ? 3.0F : 2.0F), "a sum is wrong");
      }
    });
    self.runtime.process_sets().remove(1);
    expect(self.sum(1) == 3, "after a removal");
  });
  CHECK(simgpu_counter("comms_destroyed") == 3 + (3 * 2));
}

}  // namespace
}  // namespace hvd::testing
