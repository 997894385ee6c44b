#include <catch2/catch.hpp>

#include "launcher/agent/binding.h"

namespace hvd::launcher {
namespace {

using Shares = std::vector<Cpus>;

// Two nodes of three cores with two threads each, numbered as Linux does.
Machine two_sockets() { return {{{0, 6}, {1, 7}, {2, 8}}, {{3, 9}, {4, 10}, {5, 11}}}; }

TEST_CASE("ranks get whole cores, next to each other") {
  CHECK(divide_machine(two_sockets(), Binding::kCore, 3) ==
        Shares{{0, 6, 1, 7}, {2, 8, 3, 9}, {4, 10, 5, 11}});
}

TEST_CASE("ranks share a core before they share a CPU") {
  const Machine small{{{0, 2}, {1, 3}}};
  CHECK(divide_machine(small, Binding::kCore, 4) == Shares{{0}, {2}, {1}, {3}});
  CHECK(divide_machine(small, Binding::kCore, 8) == Shares{{0}, {0}, {2}, {2}, {1}, {1}, {3}, {3}});
}

TEST_CASE("with NUMA binding, no rank straddles two nodes") {
  CHECK(divide_machine(two_sockets(), Binding::kNuma, 3) ==
        Shares{{0, 6}, {1, 7, 2, 8}, {3, 9, 4, 10, 5, 11}});
  CHECK(divide_machine(two_sockets(), Binding::kNuma, 1) == Shares{{0, 6, 1, 7, 2, 8}});
}

TEST_CASE("a node of which the mask holds little gets few ranks") {
  CHECK(divide_machine({{{0}}, {{4}, {5}, {6}}}, Binding::kNuma, 4) == Shares{{0}, {4}, {5}, {6}});
}

}  // namespace
}  // namespace hvd::launcher
