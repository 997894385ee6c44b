// A set of ranks in bounded space: it counts all of them, and lists only the first few.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "common/wire.h"

namespace hvd {

class RankTally {
 public:
  RankTally() = default;
  explicit RankTally(int rank) : count_(1), runs_{{rank, rank}} {}
  // No rank may be listed twice.
  static RankTally of(const std::vector<int>& ranks);

  int count() const { return count_; }
  int lowest() const { return runs_.front().first; }

  // The listed ranks in ascending order. In a large set, these are only the first few.
  std::vector<int> known_ranks() const;

  // Whether every listed rank of `other` is listed here too.
  bool includes(const RankTally& other) const;

  // The two must have no rank in common.
  void add(const RankTally& other);

  // "rank 3", "ranks 0-2, 5", or "ranks 0, 2, ... (500 in all)".
  std::string describe() const;

  void write(WireWriter& writer) const;
  static RankTally read(WireReader& reader);

 private:
  // Enough for an error message, and keeps a round's traffic independent of the job's size.
  static constexpr std::size_t kMaxRuns = 8;

  struct Run {
    int first;
    int last;
  };

  int count_ = 0;
  std::vector<Run> runs_;  // Ascending.
};

}  // namespace hvd
