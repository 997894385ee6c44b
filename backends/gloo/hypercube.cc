#include "backends/gloo/hypercube.h"

#include <algorithm>
#include <bit>
#include <iterator>

namespace hvd {

Hypercube::Hypercube(int size, std::size_t turn)
    : dimensions_(static_cast<int>(std::bit_width(static_cast<unsigned>(size))) - 1),
      guests_(size - corners()),
      swap_(static_cast<int>(turn % 2)) {}

std::optional<int> Hypercube::companion(int rank) const {
  if (rank >= 2 * guests_) return std::nullopt;
  return rank ^ 1;
}

std::vector<int> Hypercube::neighbours(int rank) const {
  std::vector<int> ranks;
  if (const auto other = companion(rank)) ranks.push_back(*other);
  if (is_guest(rank)) return ranks;
  for (int dimension = 0; dimension < dimensions_; ++dimension) {
    ranks.push_back(partner(rank, dimension));
  }
  std::sort(ranks.begin(), ranks.end());
  return ranks;
}

std::vector<int> Hypercube::neighbours_in_any_turn(int size, int rank) {
  std::vector<int> ranks;
  std::ranges::set_union(Hypercube(size, 0).neighbours(rank), Hypercube(size, 1).neighbours(rank),
                         std::back_inserter(ranks));
  return ranks;
}

int Hypercube::block_of(int corner) const {
  int block = 0;
  for (int bit = 0; bit < dimensions_; ++bit) block = (block << 1) | ((corner >> bit) & 1);
  return block;
}

}  // namespace hvd
