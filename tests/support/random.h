// Seeded random numbers that are the same on every platform, unlike the standard distributions.
#pragma once

#include <cstdint>
#include <random>

namespace hvd::testing {

class Random {
 public:
  explicit Random(std::uint64_t seed) : engine_(seed) {}

  int below(std::size_t bound) { return static_cast<int>(engine_() % bound); }
  bool one_in(int odds) { return below(odds) == 0; }

  template <typename T>
  T among(std::initializer_list<T> choices) {
    return choices.begin()[below(choices.size())];
  }

 private:
  std::mt19937_64 engine_;
};

}  // namespace hvd::testing
