// The ranks of one process set, as one rank of the job sees them.
#pragma once

#include <algorithm>
#include <optional>
#include <vector>

namespace hvd {

struct Membership {
  std::vector<int> ranks;  // Of the job, ascending.
  int own_rank = 0;        // Of the job. It need not be a member.
  int process_set = 0;
  std::vector<int>
      hosts;  // Of each member, numbered from 0 in the order in which they first appear.

  int size() const { return static_cast<int>(ranks.size()); }

  std::optional<int> index_of(int rank) const {
    const auto place = std::ranges::lower_bound(ranks, rank);
    if (place == ranks.end() || *place != rank) return std::nullopt;
    return static_cast<int>(place - ranks.begin());
  }
  std::optional<int> own_index() const { return index_of(own_rank); }
};

}  // namespace hvd
