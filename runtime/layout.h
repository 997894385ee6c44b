// A rank's place in the job, on its host, and across hosts.
#pragma once

#include <span>

namespace hvd {

struct Layout {
  // Hosts are numbered from 0, in the order of their lowest ranks. If `local_ranks` is empty, they
  // count up from 0 on each host.
  static Layout of(int rank, std::span<const int> host_of_rank,
                   std::span<const int> local_ranks = {});

  int rank = 0;
  int size = 1;
  int local_rank = 0;
  int local_size = 1;
  // Among the ranks that have this local rank.
  int cross_rank = 0;
  int cross_size = 1;
  bool is_homogeneous = true;

  bool operator==(const Layout&) const = default;
};

}  // namespace hvd
