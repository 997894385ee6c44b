#include "reference.h"

#include <fmt/core.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <numeric>
#include <stdexcept>

#include "support/local_job.h"

namespace hvd::testing {
namespace {

using Wide = __int128;

// Hashes both arguments, so that any element can be generated independently of the others.
std::uint64_t noise(std::uint64_t seed, std::uint64_t index) {
  std::uint64_t bits = (seed + 1) * 0x9e3779b97f4a7c15U + index;
  for (int round = 0; round < 3; ++round) bits = (bits ^ (bits >> 29)) * 0xd1342543de82ef95U;
  return bits ^ (bits >> 32);
}

// Both supported processors are little-endian.
std::uint64_t load(std::span<const std::byte> bytes, std::size_t index, std::size_t width) {
  std::uint64_t bits = 0;
  std::memcpy(&bits, &bytes[index * width], width);
  return bits;
}

void store(std::uint64_t bits, Bytes& bytes, std::size_t index, std::size_t width) {
  std::memcpy(&bytes[index * width], &bits, width);
}

struct HalfFormat {
  int fraction_bits;
  int bias;

  unsigned infinity() const { return 0x7fffU >> fraction_bits << fraction_bits; }
};

HalfFormat half_format(DataType type) {
  return type == DataType::kFloat16 ? HalfFormat{10, 15} : HalfFormat{7, 127};
}

double decode_float(DataType type, std::uint64_t bits) {
  if (type == DataType::kFloat64) return std::bit_cast<double>(bits);
  if (type == DataType::kFloat32) return std::bit_cast<float>(static_cast<std::uint32_t>(bits));
  const HalfFormat format = half_format(type);
  const auto magnitude = static_cast<unsigned>(bits & 0x7fff);
  const double sign = bits == magnitude ? 1 : -1;
  if (magnitude > format.infinity()) return std::numeric_limits<double>::quiet_NaN();
  if (magnitude == format.infinity()) return sign * std::numeric_limits<double>::infinity();
  const int exponent = std::max(1, static_cast<int>(magnitude >> format.fraction_bits));
  const unsigned steps = magnitude - ((exponent - 1U) << format.fraction_bits);
  return sign * std::ldexp(steps, exponent - format.bias - format.fraction_bits);
}

std::uint64_t encode_float(DataType type, double value) {
  if (type == DataType::kFloat64) return std::bit_cast<std::uint64_t>(value);
  if (type == DataType::kFloat32) return std::bit_cast<std::uint32_t>(static_cast<float>(value));
  const HalfFormat format = half_format(type);
  const unsigned sign = std::signbit(value) ? 0x8000 : 0;
  if (std::isnan(value)) return 0x7fff;
  if (std::isinf(value)) return sign | format.infinity();
  if (value == 0) return sign;
  const int exponent = std::max(1, std::ilogb(value) + format.bias);
  const double steps =
      std::nearbyint(std::ldexp(std::abs(value), format.bias + format.fraction_bits - exponent));
  const auto magnitude = ((exponent - 1U) << format.fraction_bits) + static_cast<unsigned>(steps);
  return sign | std::min(magnitude, format.infinity());
}

bool is_signed_integer(DataType type) {
  return type == DataType::kInt8 || type == DataType::kInt16 || type == DataType::kInt32 ||
         type == DataType::kInt64;
}

class IntegerRange {
 public:
  explicit IntegerRange(DataType type)
      : span_(Wide{1} << (8 * size_of(type))), min_(is_signed_integer(type) ? -span_ / 2 : 0) {}

  Wide wrap(std::uint64_t bits) const { return ((bits - min_) & (span_ - 1)) + min_; }

  Wide scale(Wide value, double factor, int divisor) const {
    if (factor == 1) return value / divisor;
    const auto truncated = static_cast<Wide>(static_cast<long double>(value) * factor / divisor);
    return std::clamp(truncated, min_, min_ + span_ - 1);
  }

 private:
  Wide span_;
  Wide min_;
};

std::uint64_t reduce_bools(const std::vector<std::uint64_t>& column, ReduceOp op) {
  const std::size_t ones = std::count(column.begin(), column.end(), 1);
  return op == ReduceOp::kSum || op == ReduceOp::kMax ? ones > 0 : ones == column.size();
}

std::uint64_t reduce_whole_numbers(const std::vector<std::uint64_t>& column, const Reduction& how) {
  const IntegerRange range(how.type);
  if (how.op == ReduceOp::kAverage) {
    Wide sum = 0;
    for (const std::uint64_t bits : column) {
      sum += static_cast<Wide>(static_cast<long double>(range.wrap(bits)) * how.prescale);
    }
    return static_cast<std::uint64_t>(range.scale(sum, how.postscale, how.divisor));
  }
  Wide total = range.scale(range.wrap(column[0]), how.prescale, 1);
  for (std::size_t rank = 1; rank < column.size(); ++rank) {
    const Wide next = range.scale(range.wrap(column[rank]), how.prescale, 1);
    if (how.op == ReduceOp::kMin) {
      total = std::min(total, next);
    } else if (how.op == ReduceOp::kMax) {
      total = std::max(total, next);
    } else if (how.op == ReduceOp::kProduct) {
      total = range.wrap(static_cast<std::uint64_t>(total) * static_cast<std::uint64_t>(next));
    } else {
      total = range.wrap(static_cast<std::uint64_t>(total + next));
    }
  }
  return static_cast<std::uint64_t>(range.scale(total, how.postscale, how.divisor));
}

std::uint64_t reduce_floats(const std::vector<std::uint64_t>& column, const Reduction& how) {
  double total = how.prescale * decode_float(how.type, column[0]);
  for (std::size_t rank = 1; rank < column.size(); ++rank) {
    const double next = how.prescale * decode_float(how.type, column[rank]);
    if (how.op == ReduceOp::kProduct) {
      total *= next;
    } else if (how.op == ReduceOp::kSum || how.op == ReduceOp::kAverage) {
      total += next;
    } else if (std::isnan(next) || (how.op == ReduceOp::kMin ? next < total : next > total)) {
      total = next;
    }
  }
  return encode_float(how.type, total * how.postscale / how.divisor);
}

std::uint64_t exact_element(const Reduction& how, std::uint64_t dice, bool is_chosen_rank) {
  // Mostly return the operation's identity. Otherwise, with many ranks, all results would be equal.
  if (how.type == DataType::kBool) {
    const bool means_any = how.op == ReduceOp::kSum || how.op == ReduceOp::kMax;
    return (dice % 5 == 0) == means_any;
  }
  const int small = static_cast<int>(dice % 21) - 10;
  if (!is_float(how.type)) {
    // Scaling goes through a double, which cannot hold every 64-bit integer.
    if (how.prescale == 1 && how.postscale == 1) return dice;
    return is_signed_integer(how.type) ? small : small + 10;
  }
  if (how.op != ReduceOp::kProduct || is_chosen_rank) return encode_float(how.type, small);
  return encode_float(how.type, std::ldexp(small < 0 ? -1 : 1, static_cast<int>(dice % 3) - 1));
}

}  // namespace

std::vector<DataType> all_types() {
  std::vector<DataType> types;
  for (int type = 0; !is_complex(DataType(type)); ++type) types.push_back(DataType(type));
  return types;
}

bool is_float(DataType type) {
  return type == DataType::kFloat16 || type == DataType::kBfloat16 || type == DataType::kFloat32 ||
         type == DataType::kFloat64;
}

std::vector<Reduction> all_reductions(DataType type, int ranks) {
  std::vector<Reduction> reductions;
  for (int index = 0; index <= static_cast<int>(ReduceOp::kProduct); ++index) {
    const auto op = static_cast<ReduceOp>(index);
    const int divisor = op == ReduceOp::kAverage ? ranks : 1;
    reductions.push_back({type, op, 1, 1, divisor});
    reductions.push_back({type, op, 0.5, 3, divisor});
  }
  return reductions;
}

std::string describe(const Reduction& reduction) {
  return fmt::format("{} * {}({} * {}) / {}", reduction.postscale, name_of(reduction.op),
                     reduction.prescale, name_of(reduction.type), reduction.divisor);
}

Bytes encode_floats(DataType type, const std::vector<double>& values) {
  Bytes bytes(values.size() * size_of(type));
  for (std::size_t index = 0; index < values.size(); ++index) {
    store(encode_float(type, values[index]), bytes, index, size_of(type));
  }
  return bytes;
}

std::vector<double> decode_floats(DataType type, std::span<const std::byte> bytes) {
  std::vector<double> values(bytes.size() / size_of(type));
  for (std::size_t index = 0; index < values.size(); ++index) {
    values[index] = decode_float(type, load(bytes, index, size_of(type)));
  }
  return values;
}

Bytes random_bytes(std::size_t size, std::uint64_t seed) {
  const std::size_t words = size / 8 + 1;
  Bytes bytes(words * 8);
  for (std::size_t word = 0; word < words; ++word) store(noise(seed, word), bytes, word, 8);
  bytes.resize(size);
  return bytes;
}

Bytes noisy_floats(DataType type, std::size_t count, std::uint64_t seed) {
  std::vector<double> values(count);
  for (std::size_t index = 0; index < count; ++index) {
    values[index] = std::ldexp(static_cast<std::int64_t>(noise(seed, index)), -63);
  }
  return encode_floats(type, values);
}

std::vector<Bytes> exact_inputs(const Reduction& reduction, int ranks, std::size_t count) {
  const std::size_t width = size_of(reduction.type);
  std::vector<Bytes> inputs(ranks, Bytes(count * width));
  for (std::size_t rank = 0; rank < inputs.size(); ++rank) {
    for (std::size_t index = 0; index < count; ++index) {
      const std::uint64_t dice = noise(count * ranks + rank, index);
      store(exact_element(reduction, dice, index % ranks == rank), inputs[rank], index, width);
    }
  }
  return inputs;
}

Bytes reduce_plainly(const std::vector<Bytes>& inputs, const Reduction& reduction) {
  const std::size_t width = size_of(reduction.type);
  Bytes result(inputs[0].size());
  std::vector<std::uint64_t> column(inputs.size());
  for (std::size_t index = 0; index < result.size() / width; ++index) {
    for (std::size_t rank = 0; rank < inputs.size(); ++rank) {
      column[rank] = load(inputs[rank], index, width);
    }
    if (reduction.type == DataType::kBool) {
      store(reduce_bools(column, reduction.op), result, index, width);
    } else if (is_float(reduction.type)) {
      store(reduce_floats(column, reduction), result, index, width);
    } else {
      store(reduce_whole_numbers(column, reduction), result, index, width);
    }
  }
  return result;
}

std::vector<double> adasum_plainly(std::span<const std::vector<double>> inputs) {
  if (inputs.size() == 1) return inputs.front();
  std::vector<double> a = adasum_plainly(inputs.first(inputs.size() / 2));
  const std::vector<double> b = adasum_plainly(inputs.last(inputs.size() / 2));
  const auto dot = [](const auto& x, const auto& y) {
    return std::inner_product(x.begin(), x.end(), y.begin(), 0.0);
  };
  const double of_a = 1 - dot(a, b) / (2 * dot(a, a));
  const double of_b = 1 - dot(a, b) / (2 * dot(b, b));
  for (std::size_t index = 0; index < a.size(); ++index)
    a[index] = of_a * a[index] + of_b * b[index];
  return a;
}

void expect_equal(std::span<const std::byte> actual, std::span<const std::byte> expected,
                  const std::string& what) {
  expect(actual.size() == expected.size(), what + ": the sizes differ");
  if (actual.empty() || std::memcmp(actual.data(), expected.data(), actual.size()) == 0) return;
  const auto [found, wanted] = std::mismatch(actual.begin(), actual.end(), expected.begin());
  throw std::logic_error(fmt::format("{}: byte {} of {} is {:#x}, not {:#x}", what,
                                     found - actual.begin(), actual.size(),
                                     std::to_integer<int>(*found), std::to_integer<int>(*wanted)));
}

}  // namespace hvd::testing
