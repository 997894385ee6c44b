// The reduce kernels, on every instruction set that this processor has.
#include <hwy/targets.h>

#include <catch2/catch.hpp>
#include <cmath>
#include <cstring>
#include <limits>

#include "backends/reduce/reduce.h"
#include "common/scope_exit.h"
#include "guarded_buffer.h"
#include "reference.h"

namespace hvd::testing {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr double kNan = std::numeric_limits<double>::quiet_NaN();
constexpr std::array kFloatTypes{DataType::kFloat16, DataType::kBfloat16, DataType::kFloat32,
                                 DataType::kFloat64};

void on_every_target(const std::function<void()>& body) {
  const auto choose = [](std::int64_t target) {
    hwy::SetSupportedTargetsForTest(target);
    hwy::GetChosenTarget().Update(hwy::SupportedTargets());
  };
  const ScopeExit restore([&] { choose(0); });
  for (const std::int64_t target : hwy::SupportedAndGeneratedTargets()) {
    INFO(hwy::TargetName(target));
    choose(target);
    body();
  }
}

Bytes run_kernel(const std::vector<Bytes>& inputs, const Reduction& reduction) {
  std::vector<const std::byte*> sources(inputs.size());
  for (std::size_t index = 0; index < inputs.size(); ++index) sources[index] = inputs[index].data();
  Bytes result(inputs[0].size());
  reduce(result.data(), sources, result.size(), reduction);
  return result;
}

// Replaces every NaN with the same NaN, and leaves all other bits unchanged.
Bytes with_one_nan(DataType type, const Bytes& bytes) {
  std::vector<double> values = decode_floats(type, bytes);
  for (double& value : values) value = std::isnan(value) ? kNan : value;
  return encode_floats(type, values);
}

void check_floats(const std::vector<Bytes>& inputs, const Reduction& reduction,
                  const Bytes& expected) {
  const Bytes wanted = with_one_nan(reduction.type, expected);
  on_every_target([&] {
    const Bytes actual = with_one_nan(reduction.type, run_kernel(inputs, reduction));
    CHECK_NOTHROW(expect_equal(actual, wanted, describe(reduction)));
  });
}

// Each value fills 67 elements, so that it passes through whole vectors and through the tail.
template <typename T>
T reduce_values(const std::vector<T>& values, const Reduction& reduction) {
  constexpr std::size_t kCount = 67;
  std::vector<Bytes> inputs;
  for (const T value : values) {
    const std::vector<T> copies(kCount, value);
    std::memcpy(inputs.emplace_back(kCount * sizeof(T)).data(), copies.data(), kCount * sizeof(T));
  }
  std::vector<T> result(kCount);
  std::memcpy(result.data(), run_kernel(inputs, reduction).data(), kCount * sizeof(T));
  CHECK(result.front() == result.back());
  return result.front();
}

TEST_CASE("the plain loop's 16-bit floats have the standard encodings") {
  const auto bits_of = [](DataType type, double value) {
    std::uint16_t bits = 0;
    std::memcpy(&bits, encode_floats(type, {value}).data(), sizeof(bits));
    return bits;
  };
  CHECK(bits_of(DataType::kFloat16, -1.5) == 0xbe00);
  CHECK(bits_of(DataType::kFloat16, 65519) == 0x7bff);
  CHECK(bits_of(DataType::kFloat16, 65520) == 0x7c00);
  CHECK(bits_of(DataType::kFloat16, 0x1p-24) == 0x0001);
  CHECK(bits_of(DataType::kBfloat16, 257) == 0x4380);
  CHECK(bits_of(DataType::kBfloat16, 259) == 0x4382);
}

TEST_CASE("kernels match the plain loop for every type, operation and number of sources") {
  for (const DataType type : all_types()) {
    for (const int sources : {1, 2, 3, 7}) {
      for (const Reduction& reduction : all_reductions(type, sources)) {
        if (is_integer(type) && reduction.op == ReduceOp::kAverage) continue;
        const std::vector<Bytes> inputs = exact_inputs(reduction, sources, 131);
        const Bytes expected = reduce_plainly(inputs, reduction);
        on_every_target([&] {
          CHECK_NOTHROW(expect_equal(run_kernel(inputs, reduction), expected, describe(reduction)));
        });
      }
    }
  }
}

TEST_CASE("kernels work in place on unaligned memory of any length, and stay inside it") {
  for (const DataType type : all_types()) {
    const Reduction sum{type, ReduceOp::kSum};
    for (const std::size_t count : {1, 2, 7, 8, 15, 16, 17, 31, 33, 63, 64, 65}) {
      const std::vector<Bytes> inputs = exact_inputs(sum, 2, count);
      const Bytes expected = reduce_plainly(inputs, sum);
      on_every_target([&] {
        GuardedBuffer buffer(inputs[1], Layout::kUnaligned, size_of(type), 0);
        std::byte* second = buffer.output().contiguous({0, expected.size()});
        const std::array<const std::byte*, 2> sources{inputs[0].data(), second};
        reduce(second, sources, expected.size(), sum);
        CHECK_NOTHROW(expect_equal(buffer.content(), expected, describe(sum)));
      });
    }
  }
}

TEST_CASE("every instruction set rounds inexact results to the same bits") {
  for (const DataType type : kFloatTypes) {
    const std::vector<Bytes> inputs{noisy_floats(type, 999, 1), noisy_floats(type, 999, 2),
                                    noisy_floats(type, 999, 3)};
    for (const ReduceOp op : {ReduceOp::kSum, ReduceOp::kProduct}) {
      const Reduction reduction{type, op, 0.3, 1.7, 3};
      const Bytes first = run_kernel(inputs, reduction);
      on_every_target([&] { CHECK(run_kernel(inputs, reduction) == first); });
    }
  }
}

TEST_CASE("an average that is scaled back up does not overflow on the way") {
  const Bytes huge = encode_floats(DataType::kFloat32, std::vector<double>(99, 0x1.8p127));
  const Reduction predivided{DataType::kFloat32, ReduceOp::kAverage, 0.25, 4, 3};
  on_every_target([&] { CHECK(run_kernel({huge, huge, huge}, predivided) == huge); });
}

TEST_CASE("NaN, infinities, signed zeros and subnormals follow IEEE 754 in either operand") {
  for (const DataType type : kFloatTypes) {
    Bytes lowest_bit(size_of(type));
    lowest_bit[0] = std::byte{1};
    const double tiny = decode_floats(type, lowest_bit)[0];
    const std::vector<double> specials{kNan, kInfinity, -kInfinity, 0.0, -0.0,
                                       tiny, -3 * tiny, 2,          -1};
    std::vector<double> left;
    std::vector<double> right;
    for (const double value : specials) {
      left.insert(left.end(), specials.size(), value);
      right.insert(right.end(), specials.begin(), specials.end());
    }
    const std::vector<Bytes> inputs{encode_floats(type, left), encode_floats(type, right)};
    for (const ReduceOp op : {ReduceOp::kSum, ReduceOp::kProduct, ReduceOp::kMin, ReduceOp::kMax}) {
      check_floats(inputs, {type, op}, reduce_plainly(inputs, {type, op}));
    }
  }
}

TEST_CASE("every 16-bit float is widened exactly, and rounded to nearest with ties to even") {
  Bytes every_value(2 << 16);
  for (std::size_t bits = 0; bits < 1 << 16; ++bits) std::memcpy(&every_value[2 * bits], &bits, 2);
  for (const DataType type : {DataType::kFloat16, DataType::kBfloat16}) {
    // Products that float32 holds exactly: half of them are ties, and some overflow or vanish.
    for (const double factor : {1.0, 1.5, 0.3125}) {
      const Reduction scaling{type, ReduceOp::kSum, 1, factor};
      check_floats({every_value}, scaling, reduce_plainly({every_value}, scaling));
    }
  }
}

TEST_CASE("16-bit floats are summed in float32, so partial sums neither round nor overflow") {
  const auto filled = [](DataType type, double value) {
    return encode_floats(type, std::vector(35, value));
  };
  const DataType half = DataType::kFloat16;
  check_floats({filled(half, 60000), filled(half, 60000)}, {half, ReduceOp::kAverage, 1, 1, 2},
               filled(half, 60000));
  const DataType brain = DataType::kBfloat16;
  check_floats({filled(brain, 256), filled(brain, 1), filled(brain, 1)}, {brain},
               filled(brain, 258));
}

TEST_CASE("floats are summed from the first source to the last, and divided exactly") {
  on_every_target([] {
    CHECK(reduce_values<float>({0x1p24F, 1, 1}, {}) == 0x1p24F);
    CHECK(reduce_values<float>({1, 1, 0x1p24F}, {}) == 0x1p24F + 2);
    const Reduction mean{DataType::kFloat64, ReduceOp::kAverage, 1, 1, 49};
    CHECK(reduce_values(std::vector(49, 1.0), mean) == 1.0);
  });
}

TEST_CASE("integers wrap, and saturate when scaled") {
  using Int = std::int64_t;
  using Unsigned = std::uint64_t;
  constexpr Int kMax = std::numeric_limits<Int>::max();
  on_every_target([&] {
    CHECK(reduce_values<std::int8_t>({127, 1}, {DataType::kInt8}) == -128);
    CHECK(reduce_values<Int>({kMax, 2}, {DataType::kInt64, ReduceOp::kProduct}) == -2);
    CHECK(reduce_values<Int>({-3, -3}, {DataType::kInt64, ReduceOp::kSum, 0.5}) == -2);
    CHECK(reduce_values<Int>({kMax}, {DataType::kInt64, ReduceOp::kSum, 1, 2}) == kMax);
    CHECK(reduce_values<Unsigned>({5}, {DataType::kUint64, ReduceOp::kSum, 1, -1}) == 0);
  });
}

}  // namespace
}  // namespace hvd::testing
