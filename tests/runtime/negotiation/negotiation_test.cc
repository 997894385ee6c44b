#include <array>
#include <catch2/catch.hpp>
#include <deque>

#include "runtime/negotiation/negotiator.h"

namespace hvd {
namespace {

Description allreduce_of(std::vector<std::int64_t> shape, DataType type = DataType::kFloat32) {
  return {.scope = "allreduce",
          .name = "loss",
          .kind = Collective::kAllreduce,
          .tensors = {{type, std::move(shape)}}};
}

// Returns the decision that rank 0 gets when each rank announces one description.
std::string decision_on(const std::vector<Description>& by_rank, bool are_blocking = false) {
  const int size = static_cast<int>(by_rank.size());
  std::deque<Negotiator> negotiators;
  std::deque<Operation> operations;
  std::vector<std::string_view> messages;
  for (int rank = 0; rank < size; ++rank) {
    Operation* operation =
        &operations.emplace_back(Operation{.is_blocking = are_blocking,
                                           .encoded = encode(by_rank[rank]),
                                           .sequence = by_rank[rank].name.empty() ? 7U : 0U});
    messages.push_back(negotiators.emplace_back(rank, size, 8).announce({&operation, 1}, true));
  }
  const Decisions& decisions = negotiators.front().conclude(messages);
  if (!decisions.refused.empty()) return decisions.refused.front()->error->what();
  return decisions.agreed.empty() ? "unmatched" : "agreed";
}

TEST_CASE("a mismatch names the tensor, the ranks and what differs") {
  const Description usual = allreduce_of({2, 3});
  Description odd = usual;

  SECTION("type") {
    odd.tensors[0].type = DataType::kFloat64;
    CHECK(decision_on({usual, usual, odd, usual}) ==
          "Mismatched data types for 'allreduce.loss': float32 on ranks 0-1, 3; float64 on rank 2. "
          "No rank ran it");
  }
  SECTION("shape, though the number of elements is the same") {
    CHECK(decision_on({usual, allreduce_of({3, 2}), allreduce_of({})}) ==
          "Mismatched ALLREDUCE tensor shapes for 'allreduce.loss': [2, 3] on rank 0; [3, 2] on "
          "rank 1; a rank-zero tensor on rank 2. No rank ran it");
  }
  SECTION("reduction") {
    odd.op = ReduceOp::kMax;
    CHECK_THAT(decision_on({usual, odd}), Catch::StartsWith("Mismatched reduction operation for"));
  }
  SECTION("scale") {
    odd.prescale = 0.25;
    CHECK_THAT(decision_on({usual, odd}),
               Catch::Contains("1 and 1 on rank 0; 0.25 and 1 on rank 1"));
  }
  SECTION("a member of a group") {
    odd.tensors.push_back({DataType::kInt8, {4}});
    CHECK_THAT(decision_on({usual, odd}), Catch::Contains("numbers of tensors"));
    Description other = odd;
    other.tensors[1].shape = {5};
    CHECK_THAT(decision_on({odd, other}),
               Catch::Contains("for tensor 2 of 2 in 'allreduce.loss': [4] on rank 0; [5] on"));
  }
  SECTION("kind, for operations that match by order") {
    CHECK(decision_on({{.kind = Collective::kBarrier}, {.kind = Collective::kBroadcast}}) ==
          "Mismatched operations for unnamed operation 7: BARRIER on rank 0; BROADCAST on rank 1. "
          "No rank ran it; unnamed operations match by their order on each rank");
  }
}

TEST_CASE("only the first dimension of an allgather may differ") {
  const auto gather = [](std::vector<std::int64_t> shape) {
    Description description = allreduce_of(std::move(shape));
    description.kind = Collective::kAllgather;
    return description;
  };
  CHECK(decision_on({gather({1, 3}), gather({9, 3})}) == "agreed");
  CHECK_THAT(decision_on({gather({1, 3}), gather({9, 4})}),
             Catch::Contains("[*, 3] on rank 0; [*, 4] on rank 1"));
}

TEST_CASE("one name in two scopes is a mismatch only if every rank is blocked on it") {
  Description gather = allreduce_of({1});
  gather.scope = "allgather";
  gather.kind = Collective::kAllgather;
  CHECK(decision_on({allreduce_of({1}), gather}, false) == "unmatched");
  CHECK(decision_on({allreduce_of({1}), gather}, true) ==
        "Mismatched operations for 'loss': ALLREDUCE on rank 0; ALLGATHER on rank 1. "
        "No rank ran it");
  gather.name = "labels";
  CHECK(decision_on({allreduce_of({1}), gather}, true) == "unmatched");
}

TEST_CASE("an operation is demanded only by a wait that needs one of its ranks") {
  const bool has_rank_0_started_loss = GENERATE(false, true);
  Description header = allreduce_of({1});
  header.name = "header";
  Operation demanded{.is_on_demand = true, .encoded = encode(header)};
  std::array<Operation, 2> losses;
  for (Operation& loss : losses) loss.encoded = encode(allreduce_of({1}));
  std::vector<std::vector<Operation*>> by_rank{{&demanded}, {&losses[1]}, {}};
  if (has_rank_0_started_loss) by_rank[0].push_back(losses.data());

  std::deque<Negotiator> negotiators;
  std::vector<std::string_view> messages;
  for (const auto& operations : by_rank) {
    const int rank = static_cast<int>(negotiators.size());
    messages.push_back(negotiators.emplace_back(rank, 3, 8).announce(operations, false));
  }
  CHECK(negotiators[0].conclude(messages).demands.empty());
  CHECK(negotiators[2].conclude(messages).demands.at(0).blocked.empty());
  const Demand& demand = negotiators[1].conclude(messages).demands.at(0);
  CHECK(demand.name == "header");
  CHECK(demand.blocked ==
        std::vector<const Operation*>(has_rank_0_started_loss ? 0 : 1, &losses[1]));
}

TEST_CASE("a mismatch among very many ranks stays short") {
  std::vector<Description> alternating;
  std::vector<Description> all_different;
  for (int rank = 0; rank < 1000; ++rank) {
    alternating.push_back(allreduce_of({rank % 2}));
    all_different.push_back(allreduce_of({rank}));
  }
  CHECK_THAT(decision_on(alternating),
             Catch::Contains("[1] on ranks 1, 3, 5, 7, 9, 11, 13, 15, ... (500 in all)"));
  CHECK_THAT(decision_on(all_different), Catch::Contains("[5] on rank 5; and 994 more"));
}

TEST_CASE("a repeated operation is announced in a few bytes, whatever its name") {
  Negotiator negotiator(0, 1, 8);
  Description description = allreduce_of({1000, 1000});
  description.name = std::string(300, 'n');
  Operation operation{.encoded = encode(description)};
  Operation* const pointer = &operation;

  const std::string_view first = negotiator.announce({&pointer, 1}, true);
  CHECK(first.size() > 300);
  negotiator.conclude({&first, 1});
  CHECK(negotiator.announce({&pointer, 1}, true).size() <= 8);
}

TEST_CASE("merged messages do not grow with the number of ranks") {
  const auto message_of = [](int rank, std::uint32_t id) {
    std::string message = message_header(rank);
    append_announcement(message, {.cached_id = id});
    return message;
  };
  const int kinds = GENERATE(1, 2);
  std::string merged = message_of(0, 0);
  for (int rank = 1; rank < 5000; ++rank) {
    merged = merge_messages(merged, message_of(rank, rank % kinds));
  }
  CHECK(merged.size() < 64);
  std::vector<int> counts;
  for_each_announcement(merged,
                        [&](const Announcement& /*announcement*/, const RankTally& senders) {
                          counts.push_back(senders.count());
                        });
  CHECK(counts == std::vector(kinds, 5000 / kinds));
}

TEST_CASE("a full cache gives the id of its least recently used entry to the next") {
  DescriptionCache cache(2);
  for (const char* description : {"a", "b", "a", "c"}) cache.remember(description);
  CHECK(cache.find("a") == 0U);
  CHECK_FALSE(cache.find("b"));
  CHECK(cache.find("c") == 1U);
  CHECK(cache.at(1) == "c");
  CHECK_THROWS_AS(cache.at(2), Error);
}

}  // namespace
}  // namespace hvd
