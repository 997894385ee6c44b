#include "simulator/script.h"

#include <algorithm>
#include <tuple>

namespace hvd::testing {
namespace {

constexpr int kOperations = 60;

Description random_description(Random& random, const std::string& name) {
  Description description{.scope = name.empty() ? "" : "scope", .name = name};
  description.kind = random.one_in(2) ? Collective::kAllreduce : Collective(random.below(6));
  if (description.kind == Collective::kBarrier) return description;
  const bool is_group = description.kind != Collective::kAlltoall && random.one_in(5);
  for (int tensor = is_group ? 3 : 1; tensor > 0; --tensor) {
    description.tensors.push_back({random.among({DataType::kFloat32, DataType::kInt8}),
                                   {random.among({0, 1, 40}), random.among({1, 8})}});
  }
  if (description.kind == Collective::kAllreduce) {
    description.op = random.among({ReduceOp::kSum, ReduceOp::kAverage});
  }
  return description;
}

// Makes `description` differ from that of the other ranks, and returns words of the expected error.
std::string spoil(Description& description, int way) {
  if (way == 0 || description.tensors.empty()) {
    const bool was_barrier = description.kind == Collective::kBarrier;
    description.kind = was_barrier ? Collective::kAllreduce : Collective::kBarrier;
    description.tensors.assign(was_barrier ? 1 : 0, {});
    return "Mismatched operations";
  }
  if (way == 1) {
    description.tensors.back().type = DataType::kFloat64;
    return "Mismatched data types";
  }
  if (way == 2 && description.kind == Collective::kAllreduce) {
    description.postscale = 0.5;
    return "Mismatched prescale and/or postscale factors";
  }
  if (way == 2 && description.kind == Collective::kBroadcast) {
    description.root = 1;
    return "Mismatched BROADCAST root ranks";
  }
  ++description.tensors.back().shape.back();
  return "tensor shapes";
}

ScriptedOperation script_operation(Random& random, const Description& common, int ranks) {
  ScriptedOperation operation{.by_rank = std::vector(ranks, common),
                              .is_blocking = random.one_in(8)};
  if (has_free_rows(common.kind)) {
    for (Description& own : operation.by_rank) own.tensors.front().shape.front() = random.below(90);
  }
  if (ranks == 1 || !random.one_in(6)) return operation;

  const int way = random.below(4);
  const int spared = random.below(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    if (rank == spared || (rank != (spared + 1) % ranks && random.one_in(2))) continue;
    Description& own = operation.by_rank[rank];
    operation.expected_error = spoil(own, way);
    // As in the bindings, where each kind has its own scope.
    if (way == 0 && operation.is_blocking && !own.name.empty()) own.scope = "other";
  }
  return operation;
}

// An operation is submitted just before the wait for another that is up to `lead` places earlier.
std::vector<Action> script_program(Random& random, const Script& script, int lead) {
  std::vector<std::tuple<int, int, int>> submissions;  // Before which wait, tie-break, operation.
  int after_blocking = 0;
  int last_unnamed = 0;
  for (int index = 0; index < kOperations; ++index) {
    const ScriptedOperation& operation = script.operations[index];
    int time = std::max(index - random.below(lead + 1), after_blocking);
    if (operation.is_blocking) time = index;
    if (operation.is_blocking) after_blocking = index + 1;
    const bool is_unnamed = operation.by_rank.front().name.empty();
    if (is_unnamed) time = last_unnamed = std::max(time, last_unnamed);
    submissions.emplace_back(time, is_unnamed ? index : random.below(kOperations), index);
  }
  std::sort(submissions.begin(), submissions.end());

  std::vector<Action> program;
  auto next = submissions.begin();
  for (int index = 0; index < kOperations; ++index) {
    for (; next != submissions.end() && std::get<0>(*next) <= index; ++next) {
      program.push_back({Action::kSubmit, std::get<2>(*next)});
    }
    program.push_back({Action::kWait, index});
  }
  return program;
}

}  // namespace

Script Script::generate(Random& random, int ranks) {
  const int lead = random.among({0, 2, 9});
  // Names are reused as soon as they are certain to be free, mostly with the same description, so
  // that the cache sees hits, changes and evictions.
  std::vector<Description> by_name;
  by_name.reserve(lead + 1);
  for (int name = 0; name <= lead; ++name) {
    by_name.push_back(random_description(random, "tensor" + std::to_string(name)));
  }
  Script script;
  for (int index = 0; index < kOperations; ++index) {
    Description& named = by_name[index % by_name.size()];
    if (random.one_in(5)) named = random_description(random, named.name);
    const Description common = random.one_in(4) ? random_description(random, "") : named;
    script.operations.push_back(script_operation(random, common, ranks));
  }
  for (int rank = 0; rank < ranks; ++rank) {
    script.programs.push_back(script_program(random, script, lead));
  }
  return script;
}

}  // namespace hvd::testing
