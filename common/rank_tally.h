// How many ranks did something, and the first few of them by number, in bounded space.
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
  // Each rank at most once.
  static RankTally of(const std::vector<int>& ranks);

  int count() const { return count_; }
  int lowest() const { return runs_.front().first; }

  // In order: all of them, or else the first few.
  std::vector<int> known_ranks() const;

  // Whether every known rank of `other` is a known rank here.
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
