#include "runtime/layout.h"

#include <algorithm>
#include <vector>

namespace hvd {

Layout Layout::of(int rank, std::span<const int> host_of_rank, std::span<const int> local_ranks) {
  std::vector<int> ranks_on_host(*std::max_element(host_of_rank.begin(), host_of_rank.end()) + 1);
  std::vector<int> counted;
  for (const int host : host_of_rank) counted.push_back(ranks_on_host[host]++);
  if (local_ranks.empty()) local_ranks = counted;

  const int host = host_of_rank[rank];
  Layout layout{.rank = rank,
                .size = static_cast<int>(host_of_rank.size()),
                .local_rank = local_ranks[rank],
                .local_size = ranks_on_host[host],
                .cross_size = 0};
  for (int other = 0; other < layout.size; ++other) {
    if (local_ranks[other] != layout.local_rank) continue;
    ++layout.cross_size;
    if (host_of_rank[other] < host) ++layout.cross_rank;
  }
  layout.is_homogeneous = std::all_of(ranks_on_host.begin(), ranks_on_host.end(),
                                      [&](int ranks) { return ranks == layout.local_size; });
  return layout;
}

}  // namespace hvd
