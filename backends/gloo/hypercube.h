// Arranges the ranks so that every collective takes a logarithmic number of steps and connections.
//
// The largest power of two of the ranks are the corners of a hypercube. Each remaining rank is an
// "extra": it is paired with a neighbouring corner, which acts for both. Sums therefore follow one
// fixed tree: a corner with its extra, then neighbouring corners, then neighbouring pairs, and so
// on.
#pragma once

#include <cstddef>
#include <optional>
#include <vector>

namespace hvd {

class Hypercube {
 public:
  // In odd turns a corner and its extra swap roles, so that they share the traffic.
  explicit Hypercube(int size, std::size_t turn = 0);

  int corners() const { return 1 << dimensions_; }
  int dimensions() const { return dimensions_; }
  bool has_guests() const { return guests_ > 0; }

  bool is_guest(int rank) const { return rank < 2 * guests_ && rank % 2 != swap_; }
  // For an extra, the corner that it is paired with.
  int corner_of(int rank) const { return rank < 2 * guests_ ? rank / 2 : rank - guests_; }
  int rank_at(int corner) const { return corner < guests_ ? 2 * corner + swap_ : corner + guests_; }
  // The extra of a corner, or the corner of an extra, if there is one.
  std::optional<int> companion(int rank) const;
  int partner(int rank, int dimension) const { return rank_at(corner_of(rank) ^ (1 << dimension)); }
  // Every rank that `rank` exchanges with, ascending.
  std::vector<int> neighbours(int rank) const;
  static std::vector<int> neighbours_in_any_turn(int size, int rank);

  // Recursive halving starts between neighbouring corners, so each corner ends up with the block
  // whose number is its own with the bits reversed. The mapping is its own inverse.
  int block_of(int corner) const;

 private:
  int dimensions_;
  int guests_;
  int swap_;
};

}  // namespace hvd
