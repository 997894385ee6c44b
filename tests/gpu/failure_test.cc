// Tests that each GPU failure ends in an error that names it, and leaves no rank stuck in a kernel.
#include <catch2/catch.hpp>
#include <future>
#include <latch>
#include <list>

#include "common/scope_exit.h"
#include "double/control.h"
#include "gpu_job.h"
#include "runtime/gpu/gpu_context.h"

namespace hvd::testing {
namespace {

void expect_words(const std::function<void()>& action, std::string_view words) {
  const std::string message = error_of(action).what();
  expect(message.find(words) != std::string::npos, message);
}

// Runs on the oldest NCCL, on one for each bug of non-blocking communicators, and on a recent one.
Machines any_nccl() {
  return {.options = {{"nccl_version", GENERATE(21003, 21403, 22105, 22501, 22703)}}};
}

void await_none(const char* name) {
  while (simgpu_counter(name) > 0) std::this_thread::sleep_for(std::chrono::milliseconds(1));
}

TEST_CASE("a peer's death ends a kernel that waits for it, and its output is not trusted") {
  std::promise<void> survivor_is_free;
  std::latch has_passed_barrier(2);
  Machines machines = any_nccl();
  machines.completes_on_stream = GENERATE(false, true);
  run_gpu_job(2, machines, [&](GpuRank& self) {
    self.sum(1);
    if (self.rank == 1) simgpu_hold(self.device, self.stream);
    GpuCall call(self, {.inputs = {bytes_of(Floats{1})}});
    self.barrier();
    has_passed_barrier.arrive_and_wait();
    if (self.rank == 0) {
      if (machines.completes_on_stream) call.wait();
      self.job->rank_exited(1, "was killed");
      expect_words(
          [&] { machines.completes_on_stream ? self.runtime.gpu().synchronize() : call.wait(); },
          "rank 1 on localhost was killed");
      survivor_is_free.set_value();
    } else {
      survivor_is_free.get_future().wait();
      simgpu_release(self.device, self.stream);
    }
  });
  CHECK(simgpu_counter("live_comms") == 0);
}

TEST_CASE("a peer's death ends the set-up of a communicator") {
  Machines machines = any_nccl();
  machines.options["setup_delay_ms"] = -1;
  run_gpu_job(2, machines, [](GpuRank& self) {
    GpuCall call(self, {.inputs = {bytes_of(Floats{1})}});
    if (self.rank == 0) {
      std::this_thread::sleep_for(std::chrono::milliseconds(100));
      self.job->rank_exited(1, "was killed");
    }
    expect_words([&] { call.wait(); }, "rank 1 on localhost was killed");
  });
  // The set-up was abandoned, and cleans up after itself when it eventually finishes.
  simgpu_set_option("setup_delay_ms", 0);
  await_counter("comms_aborted", simgpu_counter("comms_made"));
  CHECK(simgpu_counter("nccl_calls") == 0);
}

TEST_CASE("a rank gets its error even if a launch or an abort never returns") {
  const std::string option = GENERATE("connect_hangs", "abort_hangs");
  run_gpu_job(2, {.options = {{option, 1}, {"kernels_hang", 1}}}, [&](GpuRank& self) {
    GpuCall call(self, {.inputs = {bytes_of(Floats{1})}});
    if (self.rank == 0) {
      await_counter(option == "connect_hangs" ? "live_calls" : "nccl_launches", 2);
      self.job->rank_exited(1, "was killed");
    }
    expect_words([&] { call.wait(); }, "rank 1 on localhost was killed");
  });
  CHECK(simgpu_counter("live_calls") == 2);
  CHECK(simgpu_counter("comms_aborted") == 2);
  simgpu_set_option(option.c_str(), 0);
  await_none("live_calls");
}

TEST_CASE("garbage from a peer's aborted kernel is rejected, even if the failure arrives late") {
  std::promise<void> has_garbage;
  std::latch has_passed_barrier(2);
  run_gpu_job(2, {.options = {{"abort_waits", 0}}}, [&](GpuRank& self) {
    self.sum(1);
    if (self.rank == 1) simgpu_hold(self.device, self.stream);
    GpuCall call(self, {.inputs = {bytes_of(Floats{1})}});
    self.barrier();
    has_passed_barrier.arrive_and_wait();
    if (self.rank == 1) {
      has_garbage.get_future().wait();
      return simgpu_release(self.device, self.stream);
    }
    // The session's thread is kept busy, as if it were not scheduled, until the kernel has ended.
    std::promise<void> is_busy;
    std::once_flag once;
    const Registration slow = self.runtime.session()->health().report([&] {
      std::call_once(once, [&] {
        is_busy.set_value();
        await_counter("comms_aborted", 1);
        std::this_thread::sleep_for(std::chrono::milliseconds(100));
      });
      return Activity();
    });
    is_busy.get_future().wait();
    self.job->rank_exited(1, "was killed");
    const ScopeExit release([&] { has_garbage.set_value(); });
    expect_words([&] { call.wait(); }, "was killed");
  });
}

TEST_CASE("a kernel that hangs ends the job as a stall does") {
  const bool is_nccls_fault = GENERATE(false, true);
  const Collective kind = GENERATE(Collective::kAllreduce, Collective::kSend);
  std::promise<void> survivor_is_free;
  run_gpu_job(2, {.stall_shutdown = std::chrono::seconds(2)}, [&](GpuRank& self) {
    const auto start = [&] {
      const bool receives = kind == Collective::kSend && self.rank == 0;
      return GpuCall(self, {.kind = receives ? Collective::kReceive : kind,
                            .inputs = {bytes_of(Floats{1})},
                            .root = 1 - self.rank,
                            .name = "loss"});
    };
    self.sum(1);
    start().wait();
    self.barrier();
    if (self.rank == 1) {
      is_nccls_fault ? simgpu_set_option("kernels_hang", 1) : simgpu_hold(self.device, self.stream);
    }
    self.barrier();
    GpuCall call = start();
    if (self.rank == 1) {
      survivor_is_free.get_future().wait();
      return simgpu_release(self.device, self.stream);
    }
    const ScopeExit release([&] { survivor_is_free.set_value(); });
    const std::string message = error_of([&] { call.wait(); }).what();
    for (const char* words : {"the job stalled for 2 s", "'loss' on the GPU",
                              is_nccls_fault ? "for NCCL in" : "rank 0 waits for rank 1 in"}) {
      expect(message.find(words) != std::string::npos, message);
    }
  });
}

TEST_CASE("a kernel that hangs while its rank leaves is aborted at the stall timeout") {
  const Machines machines{.completes_on_stream = true, .stall_shutdown = std::chrono::seconds(2)};
  run_gpu_job(1, machines, [](GpuRank& self) {
    simgpu_set_option("kernels_hang", 1);
    GpuCall(self, {.inputs = {bytes_of(Floats{1})}}).wait();
  });
  CHECK(simgpu_counter("comms_aborted") == 1);
}

TEST_CASE("a rank that aborts its kernel while it leaves reports the abort") {
  run_gpu_job(2, {.stall_shutdown = std::chrono::seconds(2)}, [&](GpuRank& self) {
    self.sum(1);
    if (self.rank == 1) simgpu_hold(self.device, self.stream);
    const ScopeExit release([&] { simgpu_release(self.device, self.stream); });
    GpuCall call(self, {.inputs = {bytes_of(Floats{1})}});
    self.barrier();
    if (self.rank == 0) return self.runtime.shut_down();
    expect_words([&] { call.wait(); },
                 "stalled for 2 s, and has been shut down: rank 0 waits for rank 1");
  });
}

TEST_CASE("a launch for a round that a peer has left ends in that error") {
  std::promise<void> has_left;
  run_gpu_job(2, {}, [&](GpuRank& self) {
    self.sum(1);
    self.sum(1);
    const GpuCall::Spec last{.inputs = {bytes_of(Floats{1})}, .name = "last"};
    if (self.rank == 1) {
      has_left.get_future().wait();
      return expect_words([&] { GpuCall(self, last).wait(); },
                          "rank 0 on localhost called shutdown");
    }
    // The engine stops in the middle of a round, and the peer finds out only after its launch.
    GpuCall call(self, last);
    self.runtime.engine().wait(call.operation(), Deadline::after(std::chrono::milliseconds(20)));
    self.runtime.process_sets().stop();
    const std::int64_t launches = simgpu_counter("nccl_launches");
    has_left.set_value();
    await_counter("nccl_launches", launches + 1);
  });
  CHECK(simgpu_counter("comms_aborted") >= 1);
}

TEST_CASE("an asynchronous error fails the job, in NCCL's own words") {
  run_gpu_job(2, {}, [](GpuRank& self) {
    self.sum(1);
    self.barrier();
    if (self.rank == 0) simgpu_raise_nccl_error("port 1 is down");
    Operation never{.description = {.name = std::to_string(self.rank)}};
    expect_words([&] { self.runtime.engine().run(never); }, "port 1 is down");
  });
  CHECK(simgpu_counter("comms_aborted") == 2);
}

TEST_CASE("a failed set-up is an error on every rank, with no fallback to host staging") {
  run_gpu_job(2, {.options = {{"setup_error", 3}}}, [](GpuRank& self) {
    expect_words([&] { self.sum(1); }, "cannot connect through NCCL");
  });
}

TEST_CASE("operations that a rank had agreed to still finish after it has left") {
  run_gpu_job(2, {.completes_on_stream = GENERATE(false, true)}, [](GpuRank& self) {
    self.sum(1);
    GpuCall call(self, {.inputs = {bytes_of(Floats{1})}});
    call.wait();
    if (self.rank == 1) return;
    expect_words([&] { self.sum(1); }, "has been shut down");
    self.runtime.gpu().synchronize();
    expect(call.floats() == Floats{2}, "wrong");
  });
  CHECK(simgpu_counter("comms_aborted") == 0);
}

TEST_CASE("a rank's departure does not wait for a GPU that waits for its peer") {
  std::promise<const GpuRank*> leaver;
  run_gpu_job(2, {.completes_on_stream = true}, [&](GpuRank& self) {
    self.sum(1);
    if (self.rank == 1) simgpu_hold(self.device, self.stream);
    GpuCall call(self, {.inputs = {bytes_of(Floats{1})}});
    call.wait();
    if (self.rank == 1) {
      leaver.set_value(&self);
      self.runtime.shut_down();
    } else {
      const GpuRank* held = leaver.get_future().get();
      expect_words([&] { self.barrier(); }, "has been shut down");
      simgpu_release(held->device, held->stream);
    }
    expect(call.floats() == Floats{2}, "wrong");
  });
  CHECK(simgpu_counter("comms_aborted") == 0);
}

TEST_CASE("ranks that leave while they send to each other fail nobody") {
  const int pause = GENERATE(range(0, 2000, 100));
  run_gpu_job(2, {}, [&](GpuRank& self) {
    const GpuCall::Spec message{
        .kind = Collective::kSend, .inputs = {bytes_of(Floats{1})}, .root = 1 - self.rank};
    self.sum(1);
    std::list<GpuCall> sends;
    const auto allow_shutdown = [](const std::function<void()>& action) {
      try {
        action();
      } catch (const Error& error) {
        expect(error.kind() == ErrorKind::kShutDown, error.what());
      }
    };
    for (int count = 0; count < 4; ++count) {
      allow_shutdown([&] { sends.emplace_back(self, message); });
    }
    std::this_thread::sleep_for(std::chrono::microseconds(pause));
    self.runtime.shut_down();
    for (GpuCall& send : sends) allow_shutdown([&] { send.wait(); });
  });
  CHECK(simgpu_counter("comms_aborted") == 0);
}

TEST_CASE("a machine without a usable GPU says why") {
  const auto [option, value, words] = GENERATE(table<std::string, int, std::string>(
      {{"init_error", 34, "is a stub"},
       {"devices", 0, "no usable GPU: cannot start the CUDA driver"},
       {"driver_version", 11020, "its driver is for CUDA 11.2"}}));
  simgpu_reset();
  simgpu_set_option(option.c_str(), value);
  Gpus gpus(Environment(Environment::Variables{{"HOROVOD_FORCE_CUDA", SIMULATED_GPU_PATH}}));
  CHECK_THROWS_WITH(gpus.open(0), Catch::Contains(words));
  simgpu_reset();
  CHECK_THROWS_WITH(gpus.open(9), Catch::Contains("there is no GPU 9"));
  CHECK_THROWS_WITH(
      Gpus(Environment(Environment::Variables{{"HOROVOD_FORCE_CUDA", "/no/driver"}})).open(0),
      Catch::Contains("no usable GPU: /no/driver"));
}

TEST_CASE("an operation is refused while its stream is captured into a graph") {
  run_gpu_job(1, {.options = {{"capturing", 1}}},
              [](GpuRank& self) { expect_words([&] { self.sum(1); }, "CUDA graph"); });
}

}  // namespace
}  // namespace hvd::testing
