#include "launcher/plan/layout.h"

#include <fmt/core.h>

#include <algorithm>

#include "common/error.h"

namespace hvd::launcher {
namespace {

Layout fill_hosts(const std::vector<Host>& hosts, int process_count) {
  Layout layout;
  int rank = 0;
  for (const Host& host : hosts) {
    const int count = std::min(host.slots, process_count - rank);
    if (count == 0) break;
    HostLayout& filled = layout.emplace_back(HostLayout{.name = host.name, .user = host.user});
    for (int local = 0; local < count; ++local) {
      filled.ranks.push_back({.rank = rank++, .local_rank = local});
    }
  }
  if (rank == process_count) return layout;
  throw Error(ErrorKind::kInvalidArgument,
              fmt::format("-np asks for more processes ({}) than the hosts have slots ({})",
                          process_count, rank));
}

}  // namespace

Layout place_ranks(const std::vector<Host>& hosts, int process_count) {
  const std::vector<Host> this_host{{.name = "localhost", .slots = process_count}};
  Layout layout = fill_hosts(hosts.empty() ? this_host : hosts, process_count);

  std::vector<int> hosts_with_local_rank(process_count);
  for (HostLayout& host : layout) {
    for (Placement& place : host.ranks)
      place.cross_rank = hosts_with_local_rank[place.local_rank]++;
  }
  for (HostLayout& host : layout) {
    for (Placement& place : host.ranks) place.cross_size = hosts_with_local_rank[place.local_rank];
  }
  return layout;
}

}  // namespace hvd::launcher
