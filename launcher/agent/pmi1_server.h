// Serves version 1 of the PMI wire protocol, which MPICH and its relatives use to start. It does no
// I/O.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <utility>

#include "launcher/plan/layout.h"

namespace hvd::launcher {

// Holds one host's copy of the world's key-value store, and answers the requests of its ranks.
class Pmi1Server {
 public:
  // What the caller must do for a request, besides sending the answer.
  enum class Effect { kNone, kBarrier, kFinalize, kAbort };
  struct Outcome {
    std::string answer;  // Whole lines, or nothing.
    Effect effect = Effect::kNone;
    int exit_code = 0;  // For kAbort.
  };

  static constexpr std::string_view kBarrierAnswer = "cmd=barrier_out\n";

  explicit Pmi1Server(const MpiWorld& world);

  // `line` has no newline. Throws an Error of kind kProtocol if it is not a PMI request.
  Outcome handle(int rank, std::string_view line);

  // Returns the entries that were put since the last call. Pass those of all hosts to learn(), in
  // any order.
  std::string take_new_entries() { return std::exchange(new_entries_, {}); }
  void learn(std::string_view entries);

 private:
  std::string name_;
  int size_;
  std::map<std::string, std::string, std::less<>> store_;
  std::string new_entries_;
};

}  // namespace hvd::launcher
