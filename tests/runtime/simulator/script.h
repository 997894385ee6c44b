// A random job that is valid: it cannot deadlock unless the negotiation is wrong.
#pragma once

#include <string>
#include <vector>

#include "runtime/negotiation/operation.h"
#include "support/random.h"

namespace hvd::testing {

struct ScriptedOperation {
  std::vector<Description> by_rank;
  // The words that every rank's error must contain. Empty if the operation must succeed.
  std::string expected_error;
  // Every rank starts a blocking operation after all others have finished, and waits at once.
  bool is_blocking = false;
};

struct Action {
  enum Kind { kSubmit, kWait } kind;
  int operation;
};

struct Script {
  // Ranks wait for operations in one order, but submit them early, each in an order of its own.
  static Script generate(Random& random, int ranks);

  std::vector<ScriptedOperation> operations;
  std::vector<std::vector<Action>> programs;  // One for each rank.
};

}  // namespace hvd::testing
