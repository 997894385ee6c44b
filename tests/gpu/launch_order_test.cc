// Tests when a launch takes a turn (a CPU allreduce that orders launches), and when asynchronous
// operations stop waiting to be batched.
#include <catch2/catch.hpp>
#include <optional>

#include "backends/gpu/launch_order.h"
#include "common/variables.h"
#include "double/control.h"
#include "gpu_job.h"
#include "runtime/gpu/batch_trigger.h"
#include "runtime/gpu/gpu_context.h"

namespace hvd::testing {
namespace {

// Each turn advances the rank's clock and costs a CPU allreduce, so the clock reveals that cost.
std::uint64_t clock_of(GpuRank& self) {
  return LaunchOrder::Turn(self.runtime.gpu().order(), -2).proposal() / kMaxRanks;
}

TEST_CASE("a repeated step on one process set takes no turn") {
  const Machines machines =
      GENERATE(Machines{}, Machines{.hosts = "aba"}, Machines{.hosts = "abc"});
  const bool is_global = GENERATE(true, false);
  run_gpu_job(3, machines, [&](GpuRank& self) {
    const int set = is_global ? 0 : self.runtime.process_sets().add({0, 1});
    if (!is_global && self.rank == 2) return;
    self.sum(1, set);
    const std::uint64_t before = clock_of(self);
    for (int step = 0; step < 20; ++step) {
      // The ranks announce in different rounds and orders, beside work on the CPU.
      GpuCall first(self, {.inputs = {bytes_of(Floats{1})},
                           .name = self.rank == 0 ? "a" : "b",
                           .process_set = set});
      if (is_global) self.barrier();
      GpuCall second(self, {.inputs = {bytes_of(Floats{1})},
                            .name = self.rank == 0 ? "b" : "a",
                            .process_set = set});
      const Floats expected{is_global ? 3.0F : 2.0F};
      expect(first.floats() == expected && second.floats() == expected, "a sum is wrong");
    }
    expect(clock_of(self) == before + 1, "it took turns");
  });
}

TEST_CASE("a one-byte inline payload is not mixed up with a reserved launch") {
  run_gpu_job(2, {}, [](GpuRank& self) {
    self.sum(1);
    const GpuCall::Spec on_gpu{.inputs = {bytes_of(Floats{1})}, .name = "gpu"};
    for (int step = 0; step < 20; ++step) {
      std::optional<GpuCall> call;
      if (self.rank == step % 2) call.emplace(self, on_gpu);
      if (step % 4 < 2) self.barrier();
      std::byte value{1};
      Operation on_host{
          .description = {.kind = Collective::kAllreduce, .tensors = {{DataType::kUint8, {1}}}},
          .buffers = {{&value, &value, 1}}};
      self.runtime.engine().run(on_host);
      expect(value == std::byte{2}, "the byte is wrong");
      if (!call) call.emplace(self, on_gpu);
      expect(call->floats() == Floats{2}, "the sum is wrong");
    }
  });
}

TEST_CASE("work that a reserved round waits for goes through the host, once") {
  const bool is_message = GENERATE(false, true);
  run_gpu_job(3, {}, [&](GpuRank& self) {
    const int pair = self.runtime.process_sets().add({0, 1});
    for (int step = 0; step < 3; ++step) {
      self.sum(1);
      self.sum(1);
      // Rank 0 opens the round, which rank 1 joins only after their other work.
      const GpuCall::Spec global{.inputs = {bytes_of(Floats{1})}};
      std::optional<GpuCall> call;
      if (self.rank == 0) call.emplace(self, global);
      std::this_thread::sleep_for(std::chrono::milliseconds(50));
      if (self.rank < 2 && is_message) {
        GpuCall message(self, {.kind = self.rank == 0 ? Collective::kSend : Collective::kReceive,
                               .inputs = {bytes_of(Floats{7.0F - static_cast<float>(self.rank)})},
                               .root = 1 - self.rank,
                               .is_in_place = true});
        expect(message.floats() == Floats{7}, "the message is wrong");
      } else if (self.rank < 2) {
        expect(self.sum(1, pair) == 2, "the pair's sum is wrong");
      }
      if (!call) call.emplace(self, global);
      expect(call->floats() == Floats{3}, "the sum is wrong");
    }
  });
  CHECK(simgpu_counter("downloads") <= (is_message ? 1 : 2));
}

TEST_CASE("only the owner of the last turn reserves, and only until that has held up another") {
  LaunchOrder order(0);
  const auto run_round = [&](int owner) {
    LaunchOrder::Turn turn(order, owner);
    return turn.await(turn.proposal());
  };
  CHECK_FALSE(order.reserve(1));
  CHECK(run_round(1));
  CHECK_FALSE(order.reserve(2));
  {
    const LaunchOrder::Turn waiting(order, 2);
    CHECK_FALSE(order.reserve(1));
  }
  LaunchOrder::Reservation reservation = order.reserve(1);
  CHECK(reservation);
  CHECK_FALSE(run_round(2));
  reservation.reset();
  CHECK(run_round(1));
  CHECK_FALSE(order.reserve(1));
}

class Steps {
 protected:
  // Submits an operation named by each character, and then waits. A blank is a pause, and a dot is
  // an unnamed operation. Returns a "^" under each operation that would be launched at once.
  std::string run(const std::string& names, std::size_t bytes = 4) {
    std::string marks;
    for (const char name : names) {
      now_ += std::chrono::microseconds(name == ' ' ? 2000 : 100);
      const Operation operation{.description = {.name = name == '.' ? "" : std::string(1, name)},
                                .buffers = {{.bytes = bytes}},
                                .encoded = std::string(1, name)};
      const bool is_due = name != ' ' && trigger_.note_submitted(operation, now_);
      if (is_due) trigger_.note_announced();
      marks += is_due ? '^' : ' ';
    }
    trigger_.note_awaited();
    trigger_.note_announced();
    return marks;
  }

 private:
  BatchTrigger trigger_;
  Clock::time_point now_;
};

TEST_CASE_METHOD(Steps, "what ended a burst in the last step ends it in this one") {
  CHECK(run("abc de") == "      ");
  CHECK(run("abc de") == "  ^  ^");
  CHECK(run("abcdef") == "  ^ ^ ");
  CHECK(run("abcdef") == "     ^");
}

TEST_CASE_METHOD(Steps, "unnamed operations of one shape are told apart by their position") {
  run("....");
  CHECK(run("....") == "   ^");
}

TEST_CASE_METHOD(Steps, "a batch with enough bytes is launched at once, even in the first step") {
  CHECK(run("abcde", BatchTrigger::kWorthALaunch / 2) == " ^ ^ ");
}

}  // namespace
}  // namespace hvd::testing
