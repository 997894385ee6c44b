// What every backend's collectives must do.
#include <fmt/core.h>

#include <algorithm>
#include <atomic>
#include <catch2/catch.hpp>
#include <cmath>
#include <numeric>
#include <random>

#include "backends/algorithms/adasum.h"
#include "backends/algorithms/averages.h"
#include "guarded_buffer.h"
#include "reference.h"
#include "team.h"

namespace hvd::testing {
namespace {

// One collective call: each rank's input and its expected output.
struct Call {
  std::string name;
  std::size_t width = 1;
  std::vector<Bytes> inputs;
  std::vector<Bytes> results;
  bool may_be_in_place = false;
  std::function<void(int rank, Backend&, const InputSpans&, const OutputSpans&)> make;
};

using Sizes = std::vector<std::size_t>;

Partition partition_of(const Sizes& counts, std::size_t width) {
  Partition parts;
  for (const std::size_t count : counts) parts.add(count * width);
  return parts;
}

Bytes slice(const Bytes& bytes, Range range) {
  return {bytes.data() + range.offset, bytes.data() + range.offset + range.size};
}

void append(Bytes& to, const Bytes& more) { to.insert(to.end(), more.begin(), more.end()); }

Call allreduce(const Reduction& reduction, int size, std::size_t count) {
  Call call{.name = fmt::format("allreduce of {}, {} elements", describe(reduction), count),
            .width = size_of(reduction.type),
            .inputs = exact_inputs(reduction, size, count),
            .may_be_in_place = true};
  call.results.assign(size, reduce_plainly(call.inputs, reduction));
  call.make = [reduction](int, Backend& backend, const InputSpans& in, const OutputSpans& out) {
    hvd::allreduce(backend, in, out, reduction);
  };
  return call;
}

Call reducescatter(const Reduction& reduction, const Sizes& counts) {
  const int size = static_cast<int>(counts.size());
  const std::size_t width = size_of(reduction.type);
  const Partition parts = partition_of(counts, width);
  Call call{
      .name = fmt::format("reducescatter of {}, {} bytes", describe(reduction), parts.total()),
      .width = width,
      .inputs = exact_inputs(reduction, size, parts.total() / width)};
  const Bytes whole = reduce_plainly(call.inputs, reduction);
  for (int rank = 0; rank < size; ++rank) call.results.push_back(slice(whole, parts.part(rank)));
  call.make = [=](int rank, Backend& backend, const InputSpans& in, const OutputSpans& out) {
    hvd::reducescatter(backend, rank, in, parts, out, reduction);
  };
  return call;
}

Call allgather(const Sizes& sizes) {
  const Partition parts = partition_of(sizes, 1);
  Call call{.name = fmt::format("allgather of {} bytes", parts.total())};
  Bytes whole;
  for (const std::size_t bytes : sizes) {
    append(whole, call.inputs.emplace_back(random_bytes(bytes, whole.size())));
  }
  call.results.assign(sizes.size(), whole);
  call.make = [parts](int, Backend& backend, const InputSpans& in, const OutputSpans& out) {
    backend.allgather(in, out, parts);
  };
  return call;
}

Call broadcast(int size, int root, std::size_t bytes) {
  Call call{.name = fmt::format("broadcast of {} bytes from {}", bytes, root),
            .may_be_in_place = true};
  for (int rank = 0; rank < size; ++rank) call.inputs.push_back(random_bytes(bytes, bytes + rank));
  call.results.assign(size, call.inputs[root]);
  call.make = [root](int, Backend& backend, const InputSpans& in, const OutputSpans& out) {
    backend.broadcast(in, out, root);
  };
  return call;
}

// sent[from][to] is a number of bytes.
Call alltoall(const std::vector<Sizes>& sent) {
  const int size = static_cast<int>(sent.size());
  Call call{.name = fmt::format("alltoall of {} bytes from 0", partition_of(sent[0], 1).total()),
            .results = std::vector<Bytes>(size)};
  std::vector<Partition> received(size);
  for (int from = 0; from < size; ++from) {
    Bytes& input = call.inputs.emplace_back();
    for (int to = 0; to < size; ++to) {
      const Bytes part = random_bytes(sent[from][to], from * size + to);
      append(input, part);
      append(call.results[to], part);
      received[to].add(part.size());
    }
  }
  call.make = [=](int rank, Backend& backend, const InputSpans& in, const OutputSpans& out) {
    backend.alltoall(in, partition_of(sent[rank], 1), out, received[rank]);
  };
  return call;
}

// Ranks need not agree on buffer layouts, so each rank uses a different combination in a call.
void check(const Call& call, int rank, Backend& backend, int variant) {
  const int choice = (variant + 5 * rank) % 12;
  GuardedBuffer input(call.inputs[rank], kLayouts[choice % 3], call.width, variant);
  const std::string name = fmt::format("{}, layouts {}", call.name, choice);
  if (choice >= 9 && call.may_be_in_place) {
    call.make(rank, backend, input.input(), input.output());
    expect_equal(input.content(), call.results[rank], name + " (in place)");
    return;
  }
  GuardedBuffer output(Bytes(call.results[rank].size(), std::byte{0xee}), kLayouts[choice / 3 % 3],
                       call.width, variant + 100);
  call.make(rank, backend, input.input(), output.output());
  expect_equal(output.content(), call.results[rank], name);
  expect_equal(input.content(), call.inputs[rank], name + " (its input)");
}

// The calls follow each other with no barrier between, as they do in a job.
void check_all(const Subject& subject, const std::vector<Call>& calls, int repeats = 1) {
  INFO(subject.name);
  Team team(subject);
  CHECK_NOTHROW(team.run([&](int rank, Backend& backend) {
    int variant = 0;
    for (const Call& call : calls) {
      for (int repeat = 0; repeat < repeats; ++repeat) check(call, rank, backend, variant++);
      backend.allow_spinning(variant % 7 < 4);
    }
  }));
}

// Returns element counts around every threshold at which some backend changes its algorithm.
Sizes awkward_counts(const Subject& subject, std::size_t width) {
  Sizes counts{0, 1, 3};
  const std::size_t pass = subject.pass_bytes;
  for (const std::size_t edge : {kCacheLine, pass / 2, pass, 2 * pass}) {
    counts.insert(counts.end(), {edge / width - 1, edge / width, edge / width + 1});
  }
  counts.push_back(4 * pass / width + 5);
  return counts;
}

// Returns equal splits, splits that give one rank everything, and uneven splits. In one pass, each
// rank's window is about a cache line.
std::vector<Sizes> awkward_splits(const Subject& subject, std::size_t width) {
  std::vector<Sizes> splits;
  const std::size_t line = kCacheLine / width;
  const std::size_t pass = subject.pass_bytes / width;
  for (const std::size_t count : Sizes{0, 1, line - 1, line, line + 1, pass, pass + 1}) {
    splits.emplace_back(subject.size, count);
  }
  for (int rank = 0; rank < subject.size; ++rank) {
    splits.emplace_back(subject.size, 0)[rank] = pass + 3;
  }
  std::minstd_rand dice(subject.size);
  for (int draw = 0; draw < 4; ++draw) {
    for (std::size_t& count : splits.emplace_back(subject.size)) {
      count = dice() % 4 == 0 ? 0 : dice() % (2 * pass);
    }
  }
  return splits;
}

TEST_CASE("allreduce gives the plain loop's result for every type, operation and scaling") {
  for (const Subject& subject : with_gpus(small_subjects())) {
    std::vector<Call> calls;
    for (const DataType type : all_types()) {
      for (const Reduction& reduction : all_reductions(type, subject.size)) {
        // A full pass and a short one, which backends reduce by different algorithms.
        calls.push_back(allreduce(reduction, subject.size, subject.pass_bytes / size_of(type) + 3));
        calls.push_back(allreduce(reduction, subject.size, 7));
      }
    }
    check_all(subject, calls);
  }
}

TEST_CASE("allreduce is right for no element, for one, and around every pass boundary") {
  // With 4 ranks, the hypercube has no extra ranks. With 6, half of its corners have one.
  for (const Subject& subject : with_gpus(small_subjects({1, 2, 3, 4, 6, 7}))) {
    std::vector<Call> calls;
    for (const DataType type : {DataType::kUint8, DataType::kBfloat16, DataType::kFloat64}) {
      for (const std::size_t count : awkward_counts(subject, size_of(type))) {
        calls.push_back(allreduce({type, ReduceOp::kSum}, subject.size, count));
      }
    }
    check_all(subject, calls, subject.size <= 3 ? 12 : 1);
  }
}

TEST_CASE("reducescatter gives the plain loop's result for every type, operation and scaling") {
  for (const Subject& subject : with_gpus(small_subjects())) {
    std::vector<Call> calls;
    for (const DataType type : all_types()) {
      Sizes counts(subject.size, 3);
      counts[calls.size() / 10 % subject.size] = kCacheLine / size_of(type) + 1;
      for (const Reduction& reduction : all_reductions(type, subject.size)) {
        calls.push_back(reducescatter(reduction, counts));
      }
    }
    check_all(subject, calls);
  }
}

TEST_CASE("reducescatter leaves each rank its share, however uneven") {
  for (const Subject& subject : with_gpus(small_subjects({1, 2, 3, 4, 7}))) {
    const Reduction average{DataType::kFloat32, ReduceOp::kAverage, 1, 1, subject.size};
    std::vector<Call> calls;
    for (const Sizes& counts : awkward_splits(subject, sizeof(float))) {
      calls.push_back(reducescatter(average, counts));
    }
    check_all(subject, calls, subject.size <= 3 ? 9 : 1);
  }
}

TEST_CASE("a float16 average that fits is finite, and its tiny neighbours are not lost") {
  for (const Subject& subject : small_subjects({2, 3, 4, 6, 7})) {
    const Reduction average{DataType::kFloat16, ReduceOp::kAverage, 1, 1, subject.size};
    const Sizes counts(subject.size, 333);
    // Few elements are large, some of them only on two ranks, and whole blocks have no large one.
    std::vector<Bytes> inputs;
    for (int rank = 0; rank < subject.size; ++rank) {
      std::vector<double> values(333L * subject.size, 0x1p-23);
      values[1] = rank < 2 ? 49152 : 0;
      values[2] = rank == 1 ? INFINITY : 1;
      values[334] = -65504;
      values.back() = 40960;
      inputs.push_back(encode_floats(average.type, values));
    }
    const Bytes whole = reduce_plainly(inputs, average);
    std::vector calls{allreduce(average, subject.size, 0), reducescatter(average, counts)};
    calls[0].inputs = calls[1].inputs = inputs;
    for (int rank = 0; rank < subject.size; ++rank) {
      calls[0].results[rank] = whole;
      calls[1].results[rank] = slice(whole, partition_of(counts, 2).part(rank));
    }
    check_all(subject, calls, 6);
  }
}

TEST_CASE("allgather joins the inputs in rank order, however uneven") {
  for (const Subject& subject : with_gpus(small_subjects({1, 2, 3, 4, 7}))) {
    std::vector<Call> calls;
    for (const Sizes& sizes : awkward_splits(subject, 1)) calls.push_back(allgather(sizes));
    check_all(subject, calls, subject.size <= 3 ? 9 : 1);
  }
}

TEST_CASE("broadcast copies the input of any root") {
  for (const Subject& subject : with_gpus(small_subjects({1, 2, 3, 4, 7}))) {
    std::vector<Call> calls;
    for (const std::size_t bytes : awkward_counts(subject, 1)) {
      for (int root = 0; root < subject.size; ++root) {
        calls.push_back(broadcast(subject.size, root, bytes));
      }
    }
    check_all(subject, calls, subject.size <= 3 ? 5 : 1);
  }
}

TEST_CASE("alltoall delivers every part, however uneven") {
  for (const Subject& subject : with_gpus(small_subjects())) {
    const std::vector<Sizes> splits = awkward_splits(subject, 1);
    std::vector<Call> calls;
    for (std::size_t index = 0; index < splits.size(); ++index) {
      std::vector<Sizes> sent(subject.size, splits[index]);
      calls.push_back(alltoall(sent));
      // Now no rank can tell from its own splits how long the other ranks' transfers take.
      for (int rank = 0; rank < subject.size; ++rank) {
        sent[rank] = splits[(index + 3 * rank) % splits.size()];
      }
      calls.push_back(alltoall(sent));
    }
    check_all(subject, calls, subject.size <= 3 ? 5 : 1);
  }
}

TEST_CASE("different collectives may follow each other in any order") {
  for (const Subject& subject : with_gpus(small_subjects({2, 3, 7}))) {
    std::vector<Call> calls;
    const Reduction sum{DataType::kInt32, ReduceOp::kSum};
    for (int index = 0; index < 12; ++index) {
      const Sizes sizes(subject.size, 9 * index);
      calls.insert(calls.end(),
                   {allreduce(sum, subject.size, 29 * index), reducescatter(sum, sizes),
                    allgather(sizes), broadcast(subject.size, index % subject.size, 99 * index),
                    alltoall(std::vector(subject.size, sizes))});
    }
    std::shuffle(calls.begin(), calls.end(), std::minstd_rand(subject.size));
    check_all(subject, calls);
  }
}

TEST_CASE("every collective is right with the buffer sizes of a real job") {
  for (const Subject& subject : real_subjects({2, 3, 4})) {
    const int size = subject.size;
    const Reduction average{DataType::kFloat64, ReduceOp::kAverage, 1, 1, size};
    std::vector<Call> calls;
    // These sizes straddle the switch from the algorithm with fewest steps to that with fewest
    // bytes.
    for (const std::size_t bytes : {16 << 10, 32 << 10, 64 << 10}) {
      calls.push_back(allreduce(average, size, bytes / 8));
      calls.push_back(allreduce(average, size, bytes / 8 + 1));
    }
    calls.push_back(allreduce(average, size, subject.pass_bytes / 8 + 11));
    Sizes shares(size, 1001);
    shares.back() = subject.pass_bytes / size / 8 + 11;
    calls.push_back(reducescatter(average, shares));
    shares.back() = subject.pass_bytes + 11;
    calls.push_back(allgather(shares));
    calls.push_back(broadcast(size, 1, shares.back()));
    std::vector<Sizes> sent(size, Sizes(size, 77));
    sent[0] = shares;
    calls.push_back(alltoall(sent));
    check_all(subject, calls);
  }
}

TEST_CASE("Adasum follows its formula for each tensor, whatever it is fused with") {
  for (const Subject& subject : small_subjects({1, 2, 4})) {
    Team team(subject);
    for (const DataType type : {DataType::kFloat16, DataType::kBfloat16, DataType::kFloat64}) {
      INFO(subject.name << ", " << name_of(type));
      CHECK_NOTHROW(team.run([&](int rank, Backend& backend) {
        const Bytes input = noisy_floats(type, 301, rank);
        Bytes other = noisy_floats(type, 3, rank + 9);
        Bytes alone(input.size());
        Bytes fused = input;
        const std::array<AdasumTensor, 3> tensors{{{input.data(), alone.data(), input.size()},
                                                   {other.data(), other.data(), other.size()},
                                                   {fused.data(), fused.data(), fused.size()}}};
        adasum(backend, rank, subject.size, std::span(tensors).first(1), {type});
        adasum(backend, rank, subject.size, std::span(tensors).last(2), {type});
        expect_equal(fused, alone, "fused");
        fused = input;
        adasum(backend, rank, subject.size, std::span(tensors).last(2), {type}, {}, 4 * kCacheLine);
        expect_equal(fused, alone, "window by window");

        std::vector<std::vector<double>> inputs(subject.size);
        for (int each = 0; each < subject.size; ++each) {
          inputs[each] = decode_floats(type, noisy_floats(type, 301, each));
        }
        const std::vector<double> exact = adasum_plainly(inputs);
        const std::vector<double> actual = decode_floats(type, alone);
        for (std::size_t index = 0; index < exact.size(); ++index) {
          const double bound = type == DataType::kFloat64 ? 1e-12 : 0x1p-6;
          expect(std::abs(actual[index] - exact[index]) <= bound, "it is too far from the formula");
        }
      }));
    }
  }
}

void expect_near_sum(const Bytes& sum, const std::vector<Bytes>& inputs, DataType type) {
  const double epsilon = size_of(type) == 2 ? 0x1p-8 : 0x1p-24;
  const std::vector<double> actual = decode_floats(type, sum);
  const std::vector<double> exact = decode_floats(type, reduce_plainly(inputs, {type}));
  // Each of n roundings is off by at most epsilon times a partial sum, which is below n.
  const auto bound = static_cast<double>(inputs.size() * inputs.size()) * epsilon;
  for (std::size_t index = 0; index < exact.size(); ++index) {
    expect(std::abs(actual[index] - exact[index]) <= bound, "a sum is too far from the exact one");
  }
}

TEST_CASE("sums that round have the same bits on every rank, whatever the fusion") {
  for (const Subject& subject : small_subjects({2, 3, 4, 5, 7})) {
    Team team(subject);
    for (const DataType type : {DataType::kFloat16, DataType::kBfloat16, DataType::kFloat32}) {
      INFO(subject.name << ", " << name_of(type));
      const std::size_t width = size_of(type);
      const std::size_t count = 3 * subject.pass_bytes / width + 5;
      std::vector<Bytes> inputs(subject.size);
      std::vector<Bytes> fused(subject.size, Bytes(count * width));
      for (int rank = 0; rank < subject.size; ++rank)
        inputs[rank] = noisy_floats(type, count, rank);
      CHECK_NOTHROW(team.run([&](int rank, Backend& backend) {
        const Bytes& input = inputs[rank];
        backend.allreduce({input.data(), input.size()}, {fused[rank].data(), input.size()}, {type});
        expect_near_sum(fused[rank], inputs, type);

        Bytes apart(input.size());
        for (std::size_t done = 0, size = width; done < input.size(); done += size, size *= 2) {
          size = std::min(size, input.size() - done);
          backend.allreduce({&input[done], size}, {&apart[done], size}, {type});
        }
        expect_equal(apart, fused[rank], "in calls of growing size");

        const Partition parts = Partition::even(input.size(), subject.size);
        Bytes share(parts.part(rank).size);
        backend.reducescatter({input.data(), input.size()}, parts, {share.data(), share.size()},
                              {type});
        expect_equal(share, slice(fused[rank], parts.part(rank)), "by reducescatter");
      }));
      CHECK(std::count(fused.begin(), fused.end(), fused[0]) == subject.size);
    }
  }
}

}  // namespace
}  // namespace hvd::testing
