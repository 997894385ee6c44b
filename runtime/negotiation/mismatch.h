// Writes the error message for an operation that ranks describe differently.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "common/rank_tally.h"

namespace hvd {

// One description of an operation, and the ranks that gave it.
struct Variant {
  std::string description;  // Encoded.
  RankTally ranks;
};

// Names the operation, the first thing that differs, and what each rank has. It keeps the key
// words of Horovod's messages, which scripts and people search for.
std::string explain_mismatch(std::vector<Variant> variants, std::uint64_t sequence);

}  // namespace hvd
