// One rank that counts what an allreduce in shared memory costs it. Unlike times, the counts say
// something where many ranks share few cores.
//
// Usage: horovodrun -np <ranks> count_steps <bytes>
#include <algorithm>
#include <array>
#include <ctime>
#include <iostream>
#include <numeric>
#include <span>
#include <string>
#include <vector>

#include "backends/shm/attach.h"
#include "runtime/api/runtime.h"
#include "runtime/bootstrap/bootstrap.h"

namespace hvd {
namespace {

template <typename T>
void allreduce(Backend& backend, std::span<T> values, const Reduction& reduction) {
  const std::span bytes = std::as_writable_bytes(values);
  backend.allreduce({bytes.data(), bytes.size()}, {bytes.data(), bytes.size()}, reduction);
}

// Reports the largest count of any rank. The first call touches the slots, and maps the heaps.
void count(ShmBackend& backend, const Group& group, const char* way, std::span<float> values) {
  std::ranges::fill(values, 1);
  allreduce(backend, values, {});
  const Lockstep::Counts before = backend.counts();
  const std::clock_t start = std::clock();
  allreduce(backend, values, {});
  const Lockstep::Counts after = backend.counts();
  std::array<std::int64_t, 4> counts{
      std::int64_t(after.steps - before.steps), std::int64_t(after.bytes - before.bytes),
      std::int64_t(after.sleeps - before.sleeps), std::clock() - start};
  allreduce<std::int64_t>(backend, counts, {DataType::kInt64, ReduceOp::kMax});
  if (std::ranges::count(values, group.size() * group.size()) != std::ssize(values)) {
    throw std::runtime_error("wrong result");
  }
  if (group.rank != 0) return;
  const std::array names{"steps", "bytes", "wake-ups", "microseconds"};
  for (std::size_t index = 0; index < names.size(); ++index) {
    std::cout << "result " << group.size() << ':' << way << '/' << names.at(index) << ' '
              << counts.at(index) << '\n';
  }
}

void run(std::size_t bytes) {
  Bootstrap bootstrap;
  Runtime runtime(bootstrap.prepare(Environment::current(), {}));
  Group group{.session = runtime.session(),
              .name = "counted",
              .members = std::vector<int>(runtime.layout().size),
              .rank = runtime.layout().rank,
              .heap = std::make_shared<SharedHeap>()};
  std::iota(group.members.begin(), group.members.end(), 0);
  const ShmAttempt attempt =
      attach_shared_memory(group, Segment::Shape::for_ranks(group.size()), nullptr);
  if (!attempt.backend) throw std::runtime_error(attempt.refusal);
  const std::size_t length = bytes / sizeof(float);
  {
    std::vector<float> ordinary(length);
    count(*attempt.backend, group, "ordinary", ordinary);
  }
  count(*attempt.backend, group, "shared",
        {reinterpret_cast<float*>(group.heap->allocate(bytes)), length});
}

}  // namespace
}  // namespace hvd

int main(int argc, char** argv) {
  try {
    if (argc != 2) throw std::runtime_error("give a number of bytes");
    hvd::run(std::stoul(argv[1]));
    return 0;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
