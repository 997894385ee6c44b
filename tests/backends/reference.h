// Test inputs and their expected results, from plain loops that share no code with the kernels.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "backends/reduce/reduce.h"

namespace hvd::testing {

using Bytes = std::vector<std::byte>;

// Returns all data types except the complex ones.
std::vector<DataType> all_types();
bool is_float(DataType type);
// Returns every reduce operation, once unscaled and once scaled. Average divides by `ranks`.
std::vector<Reduction> all_reductions(DataType type, int ranks);
std::string describe(const Reduction& reduction);

// Rounds to nearest, and ties to even.
Bytes encode_floats(DataType type, const std::vector<double>& values);
std::vector<double> decode_floats(DataType type, std::span<const std::byte> bytes);

Bytes random_bytes(std::size_t size, std::uint64_t seed);
// Floats between -1 and 1, whose sum depends on its order.
Bytes noisy_floats(DataType type, std::size_t count, std::uint64_t seed);
// One input for each of up to 7 ranks. Floats round at most once, in the last step of an average,
// so every order of reduction must give the same bits.
std::vector<Bytes> exact_inputs(const Reduction& reduction, int ranks, std::size_t count);

// Floats are combined in double precision, and rounded at the end.
Bytes reduce_plainly(const std::vector<Bytes>& inputs, const Reduction& reduction);

// Applies the Adasum formula directly. The number of vectors must be a power of two.
std::vector<double> adasum_plainly(std::span<const std::vector<double>> inputs);

// Throws on a mismatch. The message contains `what` and the first byte that differs.
void expect_equal(std::span<const std::byte> actual, std::span<const std::byte> expected,
                  const std::string& what);

}  // namespace hvd::testing
