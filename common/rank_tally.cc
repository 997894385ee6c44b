#include "common/rank_tally.h"

#include <fmt/core.h>

#include <algorithm>

#include "common/error.h"
#include "common/variables.h"

namespace hvd {

RankTally RankTally::of(const std::vector<int>& ranks) {
  std::vector<int> sorted = ranks;
  std::ranges::sort(sorted);
  RankTally tally;
  for (const int rank : sorted) tally.add(RankTally(rank));
  return tally;
}

void RankTally::add(const RankTally& other) {
  count_ += other.count_;
  runs_.insert(runs_.end(), other.runs_.begin(), other.runs_.end());
  std::sort(runs_.begin(), runs_.end(), [](Run a, Run b) { return a.first < b.first; });
  std::size_t kept = 0;
  for (const Run run : runs_) {
    if (kept > 0 && runs_[kept - 1].last + 1 == run.first) {
      runs_[kept - 1].last = run.last;
    } else {
      runs_[kept++] = run;
    }
  }
  runs_.resize(std::min(kept, kMaxRuns));
}

std::vector<int> RankTally::known_ranks() const {
  std::vector<int> ranks;
  for (const Run run : runs_) {
    for (int rank = run.first; rank <= run.last; ++rank) ranks.push_back(rank);
  }
  return ranks;
}

bool RankTally::includes(const RankTally& other) const {
  return std::ranges::all_of(other.runs_, [this](Run theirs) {
    return std::ranges::any_of(
        runs_, [&](Run ours) { return ours.first <= theirs.first && theirs.last <= ours.last; });
  });
}

std::string RankTally::describe() const {
  std::string text = count_ == 1 ? "rank " : "ranks ";
  int listed = 0;
  for (const Run run : runs_) {
    if (listed > 0) text += ", ";
    text += std::to_string(run.first);
    if (run.last > run.first) text += fmt::format("-{}", run.last);
    listed += run.last - run.first + 1;
  }
  return listed == count_ ? text : fmt::format("{}, ... ({} in all)", text, count_);
}

void RankTally::write(WireWriter& writer) const {
  writer.number(count_).number(runs_.size());
  for (const Run run : runs_) writer.number(run.first).number(run.last - run.first);
}

RankTally RankTally::read(WireReader& reader) {
  RankTally tally;
  tally.count_ = reader.integer(kMaxRanks);
  tally.runs_.resize(reader.number(kMaxRuns));
  if (tally.runs_.empty()) throw Error(ErrorKind::kProtocol, "malformed message: it names no rank");
  for (Run& run : tally.runs_) {
    run.first = reader.integer(kMaxRanks);
    run.last = run.first + reader.integer(kMaxRanks);
  }
  return tally;
}

}  // namespace hvd
