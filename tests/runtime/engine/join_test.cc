// Ranks that run out of work at different times.
#include <algorithm>
#include <catch2/catch.hpp>
#include <deque>
#include <map>

#include "runtime/engine/engine.h"
#include "support/random.h"
#include "threaded_job.h"

namespace hvd::testing {
namespace {

TEST_CASE("a joined rank adds nothing, counts for an average, and can join again") {
  CHECK_NOTHROW(run_job(3, any_backend(), [](Runtime& runtime, int rank) {
    const auto reduce = [&](ReduceOp op, double prescale) {
      Exchange exchange(runtime, Collective::kAllreduce, "", Values(5000, 3 * rank));
      exchange.operation().description.op = op;
      exchange.operation().description.prescale = prescale;
      return exchange.result().back();
    };
    for (int epoch = 0; epoch < 2; ++epoch) {
      if (rank > 0) {
        expect(reduce(ReduceOp::kAverage, 1) == 3, "average");
        expect(reduce(ReduceOp::kMin, -2) == -12, "minimum");
        expect(reduce(ReduceOp::kProduct, 2) == 72, "product");
        Exchange(runtime, Collective::kBarrier, "", {}).result();
        expect_error([&] { Exchange(runtime, Collective::kAllgather, "", {1}).result(); },
                     ErrorKind::kMismatch, "not supported with Join: rank 0 called join()");
      }
      if (rank == 2) expect(reduce(ReduceOp::kMax, -1) == -6, "maximum");
      std::int32_t last = -1;
      Exchange join(runtime, Collective::kJoin, "", {});
      join.operation().found_rank = &last;
      join.result();
      expect(last == 2, "the last to join");
      expect(sum(runtime, 1) == 3, "unnamed operations are out of step");
    }
  }));
}

struct SimulatedRank {
  SimulatedRank(int rank, int size, int cache) : negotiator(rank, size, cache) {}

  // Queues a random subset of the names in a random order, and then a join, without any waits.
  void write_program(Random& random) {
    for (int name = 0; name < 12; ++name) {
      if (random.one_in(3)) continue;
      const Description description{.name = std::to_string(name),
                                    .kind = Collective::kAllreduce,
                                    .tensors = {{DataType::kInt8, {name}}}};
      program.insert(program.begin() + random.below(program.size() + 1), {description});
    }
    program.push_back({.description = {.kind = Collective::kJoin}, .found_rank = &last_to_join});
  }

  std::string announce(Random& random) {
    while (submitted < program.size() && !random.one_in(3)) pending.add(program[submitted++]);
    std::vector<Operation*> fresh;
    pending.take_unannounced(fresh);
    return std::string(negotiator.announce(fresh, false));
  }

  Negotiator negotiator;
  PendingOperations pending;
  std::deque<Operation> program;
  std::size_t submitted = 0;
  std::int32_t last_to_join = -1;
};

// Returns the names that were agreed on, which must be the same on every rank.
std::vector<std::string> run_round(std::deque<SimulatedRank>& ranks, Random& random) {
  std::vector<std::string> messages;
  messages.reserve(ranks.size());
  for (SimulatedRank& rank : ranks) messages.push_back(rank.announce(random));
  for (int merges = random.below(ranks.size()); merges > 0; --merges) {
    const auto lower = messages.begin() + random.below(messages.size() - 1);
    *lower = merge_messages(*lower, *(lower + 1));
    messages.erase(lower + 1);
  }
  const std::vector<std::string_view> views(messages.begin(), messages.end());
  std::optional<std::vector<std::string>> common;
  for (SimulatedRank& rank : ranks) {
    std::vector<std::string> names;
    for (Operation* operation : rank.negotiator.conclude(views).agreed) {
      names.push_back(operation->description.name);
      rank.pending.finish(*operation);
    }
    REQUIRE(names == common.value_or(names));
    REQUIRE((rank.pending.empty() || rank.negotiator.has_unmatched()));
    common = names;
  }
  return *common;
}

TEST_CASE("whoever joins when, each operation runs once, and the join last", "[simulator]") {
  for (int seed = 0; seed < 300; ++seed) {
    CAPTURE(seed);
    Random random(seed);
    const int size = random.among({1, 2, 3, 7});
    const int cache = random.among({0, 3, 100});
    std::deque<SimulatedRank> ranks;
    std::map<std::string, int> due;
    for (int rank = 0; rank < size; ++rank) {
      ranks.emplace_back(rank, size, cache).write_program(random);
      for (const Operation& operation : ranks.back().program) due[operation.description.name] = 1;
    }
    std::map<std::string, int> ran;
    for (int round = 0; round < 1000 && !ran.contains(""); ++round) {
      for (const std::string& name : run_round(ranks, random)) ++ran[name];
    }
    REQUIRE(ran == due);
    for (const SimulatedRank& rank : ranks) {
      REQUIRE((rank.pending.empty() && !rank.negotiator.has_unmatched()));
      REQUIRE(rank.last_to_join == ranks.front().last_to_join);
    }
  }
}

}  // namespace
}  // namespace hvd::testing
