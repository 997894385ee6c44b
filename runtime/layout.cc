#include "runtime/layout.h"

#include <algorithm>
#include <vector>

namespace hvd {

Layout Layout::of(int rank, std::span<const int> host_of_rank) {
  std::vector<int> ranks_on_host(*std::max_element(host_of_rank.begin(), host_of_rank.end()) + 1);
  for (const int host : host_of_rank) ++ranks_on_host[host];

  const int host = host_of_rank[rank];
  Layout layout{.rank = rank, .size = static_cast<int>(host_of_rank.size())};
  layout.local_rank =
      static_cast<int>(std::count(host_of_rank.begin(), host_of_rank.begin() + rank, host));
  layout.local_size = ranks_on_host[host];

  const auto hosts_with_local_rank = [&](auto end) {
    return static_cast<int>(std::count_if(ranks_on_host.begin(), end,
                                          [&](int ranks) { return ranks > layout.local_rank; }));
  };
  layout.cross_rank = hosts_with_local_rank(ranks_on_host.begin() + host);
  layout.cross_size = hosts_with_local_rank(ranks_on_host.end());
  layout.is_homogeneous = std::all_of(ranks_on_host.begin(), ranks_on_host.end(),
                                      [&](int ranks) { return ranks == layout.local_size; });
  return layout;
}

}  // namespace hvd
