// The members of one process set.
#pragma once

#include <algorithm>
#include <optional>
#include <vector>

namespace hvd {

struct Membership {
  std::vector<int> ranks;  // Their ranks in the job, ascending.
  int own_rank = 0;        // Our rank in the job, which need not be a member.
  int process_set = 0;
  std::vector<int>
      hosts;  // The host of each member, numbered from 0 in order of appearance.

  int size() const { return static_cast<int>(ranks.size()); }

  std::optional<int> index_of(int rank) const {
    const auto place = std::ranges::lower_bound(ranks, rank);
    if (place == ranks.end() || *place != rank) return std::nullopt;
    return static_cast<int>(place - ranks.begin());
  }
  std::optional<int> own_index() const { return index_of(own_rank); }
};

}  // namespace hvd
