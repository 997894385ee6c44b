#include "backends/interface/group.h"

#include <algorithm>

namespace hvd {

Group Group::subgroup(std::string_view label, const std::vector<int>& chosen) const {
  Group part = *this;
  part.name.append("/").append(label);
  part.members.clear();
  for (const int member : chosen) part.members.push_back(members[member]);
  part.rank = static_cast<int>(std::find(chosen.begin(), chosen.end(), rank) - chosen.begin());
  return part;
}

}  // namespace hvd
