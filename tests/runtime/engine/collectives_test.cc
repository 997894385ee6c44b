// Operations through whole runtimes: matching, fusion and results.
#include <algorithm>
#include <catch2/catch.hpp>
#include <deque>
#include <numeric>
#include <random>

#include "threaded_job.h"

namespace hvd::testing {
namespace {

constexpr std::array kKinds{Collective::kAllreduce, Collective::kAllgather, Collective::kBroadcast,
                            Collective::kAlltoall, Collective::kReducescatter};

// One of many different operations, whose expected result a plain loop computes.
struct Case {
  int number;
  int size;

  Collective kind() const { return kKinds.at(number % kKinds.size()); }
  int root() const { return number % size; }
  int rows_between(int from, int to) const { return (number + 2 * from + to) % 4; }

  Values input(int rank) const {
    // Some tensors are empty, and some are longer than a shared memory slot.
    int rows = number % 13 == 0 ? 70001 : number % 7;
    if (kind() == Collective::kAllgather) rows += (rank + number) % 3;
    if (kind() == Collective::kAlltoall) rows = 4 * size;
    Values values(rows);
    std::iota(values.begin(), values.end(), 1000 * number + 100 * rank);
    return values;
  }

  Values total() const {
    Values values(input(0).size());
    for (int rank = 0; rank < size; ++rank) {
      const Values addend = input(rank);
      for (std::size_t row = 0; row < values.size(); ++row) values[row] += addend[row];
    }
    return values;
  }

  Values expected(int rank) const {
    if (kind() == Collective::kAllreduce) return total();
    if (kind() == Collective::kBroadcast) return input(root());
    Values values;
    if (kind() == Collective::kReducescatter) {
      const Values all = total();
      std::vector<int> shares(size);
      for (std::size_t row = 0; row < all.size(); ++row) ++shares[row % size];
      const auto first = all.begin() + std::accumulate(shares.begin(), shares.begin() + rank, 0);
      return {first, first + shares[rank]};
    }
    for (int from = 0; from < size; ++from) {
      const Values sent = input(from);
      auto first = sent.begin();
      auto last = sent.end();
      if (kind() == Collective::kAlltoall) {
        for (int to = 0; to < rank; ++to) first += rows_between(from, to);
        last = first + rows_between(from, rank);
      }
      values.insert(values.end(), first, last);
    }
    return values;
  }

  void prepare(Operation& operation, int rank) const {
    if (kind() == Collective::kBroadcast) operation.description.root = root();
    for (int to = 0; to < size; ++to) operation.send_rows.push_back(rows_between(rank, to));
  }
};

TEST_CASE("named operations of every kind match in any order, whatever the fusion and the cache") {
  const int size = GENERATE(1, 2, 3);
  const Tuning tuning = GENERATE(Tuning{}, Tuning{true, 40, 5}, Tuning{true, 0, 0}, Tuning{false},
                                 Tuning{false, 40, 5});
  const bool spans_hosts = GENERATE(false, true);
  if (spans_hosts && (size < 3 || !tuning.allow_shared_memory)) return;
  CAPTURE(size, tuning.describe(), spans_hosts);
  CHECK_NOTHROW(run_job(size, {tuning, spans_hosts}, [&](Runtime& runtime, int rank) {
    std::vector<int> order(40);
    std::iota(order.begin(), order.end(), 0);
    std::mt19937 random(rank);
    for (int step = 0; step < 3; ++step) {
      std::shuffle(order.begin(), order.end(), random);
      std::deque<Exchange> exchanges;
      for (const int number : order) {
        const Case that{number, size};
        exchanges.emplace_back(runtime, that.kind(), std::to_string(number), that.input(rank));
        that.prepare(exchanges.back().operation(), rank);
        exchanges.back().start();
      }
      for (std::size_t index = 0; index < order.size(); ++index) {
        expect(exchanges[index].result() == Case{order[index], size}.expected(rank),
               "wrong result of operation " + std::to_string(order[index]));
      }
    }
  }));
}

TEST_CASE("a small allreduce gives the same whether one rank blocks, or all, or none") {
  CHECK_NOTHROW(run_job(3, {}, [](Runtime& runtime, int rank) {
    for (int blocking_ranks = 0; blocking_ranks <= 3; ++blocking_ranks) {
      Exchange average(runtime, Collective::kAllreduce, "", {-rank, 7 + rank * rank});
      average.operation().description.op = ReduceOp::kAverage;
      if (rank >= blocking_ranks) average.start();
      expect(average.result() == Values{-1, 8}, "wrong average");
    }
  }));
}

TEST_CASE("a mismatch reaches every rank, and the job stays usable") {
  const Tuning tuning{.allow_shared_memory = GENERATE(true, false)};
  CHECK_NOTHROW(run_job(3, {tuning}, [](Runtime& runtime, int rank) {
    expect(sum(runtime, 1, "x") == 3, "before");
    Exchange good(runtime, Collective::kAllreduce, "good", {rank});
    Exchange bad(runtime, Collective::kAllreduce, "x", Values(rank == 1 ? 2 : 1));
    bad.start();
    good.start();
    expect_error([&] { bad.result(); }, ErrorKind::kMismatch,
                 "shapes for 'x': [1] on ranks 0, 2; [2] on rank 1");
    expect(good.result() == Values{3}, "beside");

    Exchange unnamed(runtime, rank == 0 ? Collective::kBroadcast : Collective::kAllreduce, "", {1});
    expect_error([&] { unnamed.result(); }, ErrorKind::kMismatch, "Mismatched operations");

    Exchange scalar(runtime, Collective::kAllgather, "scalar", {1});
    scalar.operation().description.tensors.front().shape.clear();
    expect_error([&] { scalar.result(); }, ErrorKind::kMismatch, "rank-zero tensor");
    expect(sum(runtime, 2, "x") == 6 && sum(runtime, 3) == 9, "after");
  }));
}

TEST_CASE("a name in flight is refused, and is free again afterwards") {
  CHECK_NOTHROW(run_job(2, {}, [](Runtime& runtime, int rank) {
    Exchange first(runtime, Collective::kAllreduce, "x", {1});
    if (rank == 0) {
      first.start();
      expect_error([&] { sum(runtime, 1, "x"); }, ErrorKind::kInvalidArgument,
                   "same name as another tensor");
    }
    // It also shows that a barrier does not wait for other operations.
    Exchange(runtime, Collective::kBarrier, "", {}).result();
    expect(first.result() == Values{2} && sum(runtime, 5, "x") == 10, "wrong sum");
  }));
}

}  // namespace
}  // namespace hvd::testing
