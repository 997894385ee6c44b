// Puts into words how ranks disagree on an operation.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "common/rank_tally.h"

namespace hvd {

// One of the ways in which ranks described an operation.
struct Variant {
  std::string description;  // Encoded.
  RankTally ranks;
};

// Names the operation, the first thing that differs, and what each rank has. It keeps the key
// words of Horovod's messages, which scripts and people search for.
std::string explain_mismatch(std::vector<Variant> variants, std::uint64_t sequence);

}  // namespace hvd
