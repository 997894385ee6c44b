// Version 1 of the PMI wire protocol, with which MPICH and its relatives start. It does no I/O.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <utility>

#include "launcher/plan/mpi_world.h"

namespace hvd::launcher {

// One host's copy of a world's key-value store, and the answers to its ranks' lines.
class Pmi1Server {
 public:
  // What a line asks of the job, besides an answer.
  enum class Effect { kNone, kBarrier, kFinalize, kAbort };
  struct Outcome {
    std::string answer;  // Whole lines, or nothing.
    Effect effect = Effect::kNone;
    int exit_code = 0;  // For kAbort.
  };

  static constexpr std::string_view kBarrierAnswer = "cmd=barrier_out\n";

  explicit Pmi1Server(const MpiWorld& world);

  // `line` is without its end. Throws an Error of kind kProtocol for one that is not PMI.
  Outcome handle(int rank, std::string_view line);

  // What was put since the last call. That of all hosts, joined in any order, is for `learn`.
  std::string take_news() { return std::exchange(news_, {}); }
  void learn(std::string_view news);

 private:
  std::string name_;
  int size_;
  std::map<std::string, std::string, std::less<>> store_;
  std::string news_;
};

}  // namespace hvd::launcher
