#include "backends/gloo/hypercube.h"

#include <algorithm>
#include <bit>

namespace hvd {

Hypercube::Hypercube(int size)
    : dimensions_(static_cast<int>(std::bit_width(static_cast<unsigned>(size))) - 1),
      guests_(size - corners()) {}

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

int Hypercube::block_of(int corner) const {
  int block = 0;
  for (int bit = 0; bit < dimensions_; ++bit) block = (block << 1) | ((corner >> bit) & 1);
  return block;
}

}  // namespace hvd
