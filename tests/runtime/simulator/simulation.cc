#include "simulator/simulation.h"

#include <fmt/core.h>

#include <algorithm>
#include <deque>
#include <map>
#include <stdexcept>
#include <vector>

#include "runtime/engine/engine.h"
#include "runtime/engine/executor.h"
#include "runtime/negotiation/negotiator.h"
#include "simulator/script.h"

namespace hvd::testing {
namespace {

void require(bool holds, const std::string& violation) {
  if (!holds) throw std::logic_error(violation);
}

Buffers sizes_of(const TensorType& tensor) {
  std::size_t row_bytes = size_of(tensor.type);
  for (std::size_t axis = 1; axis < tensor.shape.size(); ++axis) row_bytes *= tensor.shape[axis];
  return {.bytes = row_bytes * (tensor.shape.empty() ? 1 : tensor.shape.front()),
          .row_bytes = row_bytes};
}

struct Rank {
  Rank(int rank, int size, std::size_t cache_capacity, std::size_t operation_count)
      : negotiator(rank, size, cache_capacity), operations(operation_count) {}

  Negotiator negotiator;
  PendingOperations pending;
  std::vector<Operation> operations;  // In the script's order.
  std::size_t next_action = 0;
  std::size_t finished_rounds = 0;
  bool is_in_round = false;
  bool is_dead = false;
};

struct Round {
  std::map<int, std::string> posted;
  std::vector<std::string> delivered;  // The backend's output, once all messages are in.
  std::string outcome;                 // As the first rank to finish saw it.
};

class Simulation {
 public:
  Simulation(std::uint64_t seed, Sabotage sabotage, SimulationReport& report)
      : random_(seed),
        size_(random_.among({1, 2, 2, 3, 4, 7, 24})),
        threshold_(random_.among({0, 100, 1 << 20})),
        script_(Script::generate(random_, size_)),
        submitters_(script_.operations.size()),
        report_(&report) {
    const int cache_capacity = random_.among({0, 1, 3, 8, 1024});
    for (int rank = 0; rank < size_; ++rank) {
      const bool is_odd_one = sabotage == Sabotage::kUnequalCaches && rank == 0;
      ranks_.emplace_back(rank, size_, cache_capacity + (is_odd_one ? 2 : 0),
                          script_.operations.size());
    }
  }

  void run() {
    const int death_step = random_.one_in(5) ? random_.below(100 * std::size_t(size_)) : -1;
    for (int step = 0; take_step(); ++step) {
      if (step != death_step) continue;
      ranks_[random_.below(size_)].is_dead = report_->had_death = true;
      report_->trace += "a rank dies\n";
    }
    for (int rank = 0; rank < size_; ++rank) check_end(rank);
  }

 private:
  using Event = void (Simulation::*)(int rank);

  // These are the engine's rules for when a rank takes part.
  bool take_step() {
    std::vector<std::pair<Event, int>> possible;
    for (int index = 0; index < size_; ++index) {
      const Rank& rank = ranks_[index];
      if (rank.is_dead) continue;
      if (can_act(index)) possible.emplace_back(&Simulation::act, index);
      const std::size_t posted = round_of(rank).posted.size();
      if (rank.is_in_round) {
        if (posted == ranks_.size()) possible.emplace_back(&Simulation::finish_round, index);
      } else if (rank.pending.has_unannounced() || (!rank.pending.empty() && posted > 0)) {
        possible.emplace_back(&Simulation::begin_round, index);
      }
    }
    if (possible.empty()) return false;
    const auto [event, rank] = possible[random_.below(possible.size())];
    (this->*event)(rank);
    return true;
  }

  Round& round_of(const Rank& rank) { return rounds_[rank.finished_rounds]; }

  bool can_act(int index) const {
    const Rank& rank = ranks_[index];
    if (rank.next_action == script_.programs[index].size()) return false;
    const Action action = script_.programs[index][rank.next_action];
    return action.kind == Action::kSubmit || rank.operations[action.operation].is_finished;
  }

  void act(int index) {
    Rank& rank = ranks_[index];
    const Action action = script_.programs[index][rank.next_action++];
    if (action.kind == Action::kWait) return;
    const ScriptedOperation& scripted = script_.operations[action.operation];
    Operation& operation = rank.operations[action.operation];
    operation.description = scripted.by_rank[index];
    operation.is_blocking = scripted.is_blocking;
    for (const TensorType& tensor : operation.description.tensors) {
      operation.buffers.push_back(sizes_of(tensor));
    }
    rank.pending.add(operation);
    ++submitters_[action.operation];
    report_->trace +=
        fmt::format("rank {} submits #{}, {}\n", index, action.operation, operation.label());
  }

  void begin_round(int index) {
    Rank& rank = ranks_[index];
    std::vector<Operation*> fresh;
    rank.pending.take_unannounced(fresh);
    Round& round = round_of(rank);
    round.posted[index] = rank.negotiator.announce(fresh, fresh.size() == rank.pending.size());
    rank.is_in_round = true;
    report_->trace += fmt::format("rank {} begins round {}\n", index, rank.finished_rounds);
    if (round.posted.size() == ranks_.size()) deliver(round);
  }

  // Shared memory merges nothing and TCP everything; a composed backend is in between.
  void deliver(Round& round) {
    for (const auto& [rank, message] : round.posted) round.delivered.push_back(message);
    for (int merges = random_.among({0, size_ / 2, size_ - 1}); merges > 0; --merges) {
      const auto lower = round.delivered.begin() + random_.below(round.delivered.size() - 1);
      *lower = merge_messages(*lower, *(lower + 1));
      round.delivered.erase(lower + 1);
    }
  }

  void finish_round(int index) {
    Rank& rank = ranks_[index];
    Round& round = round_of(rank);
    const std::vector<std::string_view> messages(round.delivered.begin(), round.delivered.end());
    const Decisions& decisions = rank.negotiator.conclude(messages);
    std::string outcome = fmt::format("unanimous {}, unmatched {},", decisions.is_unanimous,
                                      rank.negotiator.has_unmatched());
    for (const Batch& batch : fuse(decisions.agreed, threshold_))
      outcome += check_batch(rank, batch);
    for (Operation* operation : decisions.agreed) outcome += finish(rank, *operation);
    for (Operation* operation : decisions.refused) outcome += finish(rank, *operation);
    report_->trace +=
        fmt::format("rank {} finishes round {}: {}\n", index, rank.finished_rounds, outcome);
    report_->unanimous_rounds += decisions.is_unanimous ? 1 : 0;

    if (round.outcome.empty()) round.outcome = outcome;
    require(outcome == round.outcome, "two ranks drew different conclusions from one round");
    require(
        rank.pending.empty() || rank.pending.has_unannounced() || rank.negotiator.has_unmatched(),
        "a rank may sleep on unmatched work, but its peers would not wake it");
    rank.is_in_round = false;
    ++rank.finished_rounds;
  }

  std::string check_batch(const Rank& rank, const Batch& batch) const {
    const Description& first = batch.front().operation->description;
    std::string text = " batch";
    std::size_t bytes = 0;
    for (const Piece& piece : batch) {
      const Description& own = piece.operation->description;
      require(own.kind == first.kind && own.op == first.op, "a batch mixes operations");
      require(own.kind != Collective::kAllreduce || piece.tensor().type == batch[0].tensor().type,
              "a batch sums different types");
      bytes += has_free_rows(own.kind) ? 0 : piece.buffers().bytes;
      text += fmt::format(" #{}.{}", piece.operation - rank.operations.data(), piece.index);
    }
    require(batch.size() == 1 || bytes <= threshold_, "a batch exceeds the fusion threshold");
    return text;
  }

  std::string finish(Rank& rank, Operation& operation) {
    const auto index = static_cast<std::size_t>(&operation - rank.operations.data());
    const std::string& expected = script_.operations[index].expected_error;
    const std::string error = operation.error ? operation.error->what() : "";
    require(!operation.is_finished, fmt::format("#{} finished twice", index));
    require(submitters_[index] == size_, fmt::format("#{} finished before all had it", index));
    require(error.empty() == expected.empty() && error.find(expected) != std::string::npos,
            fmt::format("#{} should end with '{}', but ended with '{}'", index, expected, error));
    ++(error.empty() ? report_->agreed : report_->refused);
    rank.pending.finish(operation);
    return fmt::format(" #{} '{}'", index, error);
  }

  void check_end(int index) {
    Rank& rank = ranks_[index];
    if (!report_->had_death) {
      require(rank.next_action == script_.programs[index].size(),
              fmt::format("rank {} is deadlocked", index));
      require(!rank.is_in_round && !rank.negotiator.has_unmatched(), "an idle job is not at rest");
      return;
    }
    rank.pending.fail_all(Error(ErrorKind::kJobFailed, "a rank died"));
    for (const Operation& operation : rank.operations) {
      require(operation.is_finished || operation.encoded.empty(), "a death left work unfinished");
    }
  }

  Random random_;
  int size_;
  std::size_t threshold_;
  Script script_;
  std::vector<int> submitters_;
  SimulationReport* report_;
  std::deque<Rank> ranks_;
  std::map<std::size_t, Round> rounds_;
};

}  // namespace

SimulationReport simulate(std::uint64_t seed, Sabotage sabotage) {
  SimulationReport report;
  try {
    Simulation(seed, sabotage, report).run();
  } catch (const std::exception& violation) {
    report.violation = violation.what();
  }
  return report;
}

}  // namespace hvd::testing
