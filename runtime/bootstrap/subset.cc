#include "runtime/bootstrap/subset.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

namespace hvd {

void narrow_to_subset(Settings& settings, const std::vector<int>& ranks) {
  if (ranks.empty()) return;
  std::vector<bool> is_listed(settings.size);
  for (const int rank : ranks) {
    if (rank < 0 || rank >= settings.size) {
      throw Error(ErrorKind::kInvalidArgument,
                  fmt::format("the list of ranks names {}, but the launch has only ranks 0 to {}",
                              rank, settings.size - 1));
    }
    if (is_listed[rank]) {
      throw Error(ErrorKind::kInvalidArgument,
                  fmt::format("the list of ranks names {} twice", rank));
    }
    is_listed[rank] = true;
  }
  if (std::cmp_equal(ranks.size(), settings.size) && std::ranges::is_sorted(ranks)) return;

  std::vector<int>& members = settings.members;
  if (is_listed[settings.rank]) {
    members = ranks;
  } else {
    for (int rank = 0; rank < settings.size; ++rank) {
      if (!is_listed[rank]) members.push_back(rank);
    }
    settings.log().write(LogLevel::kWarning,
                         fmt::format("rank {} is not in the list that it gave to init, so it forms "
                                     "a job with the others that are not, {} in all",
                                     settings.rank, members.size()));
  }
  settings.rank = static_cast<int>(std::ranges::find(members, settings.rank) - members.begin());
  settings.size = static_cast<int>(members.size());
}

}  // namespace hvd
