// Inputs at the edges of their types, on which NCCL's own arithmetic differs from the CPU's.
#include <catch2/catch.hpp>
#include <cmath>
#include <limits>

#include "gpu_job.h"
#include "runtime/engine/executor.h"

namespace hvd::testing {
namespace {

using enum DataType;
using Values = std::vector<double>;

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

Machines with_or_without_kernels() {
  return GENERATE(Machines{}, Machines{"no kernels", {{"module_error", 222}}});
}

// Each value, `times` times in a row.
Values repeat(const Values& values, std::size_t times) {
  Values all;
  for (const double value : values) all.insert(all.end(), times, value);
  return all;
}

void expect_values(const Bytes& result, DataType type, const Values& expected,
                   double tolerance = 0) {
  const Values actual = decode_floats(type, result);
  expect(actual.size() == expected.size(), "the size is wrong");
  for (std::size_t at = 0; at < actual.size(); ++at) {
    const double own = actual[at];
    const double due = expected[at];
    if (own == due || (std::isnan(own) && std::isnan(due))) continue;
    expect(std::isfinite(due) && std::abs(own - due) <= tolerance * std::abs(due),
           "element " + std::to_string(at) + " is " + std::to_string(own));
  }
}

TEST_CASE("a float16 average that fits is finite, and a tiny one is not lost") {
  const Machines machines = with_or_without_kernels();
  const int size = GENERATE(2, 3);
  // The second count is too large to be reduced in float32, and is a multiple of neither size.
  const std::size_t times = GENERATE(1, 64 * 1201);
  const Values values = repeat({40000, 0x1p-24, 65504, -65504, 0x1p-23, kInfinity, kNan}, times);
  const Bytes input = encode_floats(kFloat16, values);
  run_gpu_job(size, machines, [&](GpuRank& self) {
    GpuCall::Spec spec{.inputs = {input}, .type = kFloat16, .op = HVD_AVERAGE};
    spec.is_in_place = self.rank == 0;
    expect_values(GpuCall(self, spec).results()[0], kFloat16, values, 1e-3);
    spec.prescale = 0.25;
    spec.postscale = 4;
    spec.inputs.push_back(encode_floats(kFloat16, {60000}));
    const std::vector<Bytes> fused = GpuCall(self, spec).results();
    expect_values(fused[0], kFloat16, values, 1e-3);
    expect_values(fused[1], kFloat16, {60000}, 1e-3);

    const Range own = share_of_rows(values.size(), self.rank, size);
    const auto share = std::span(values).subspan(own.offset, own.size);
    GpuCall scattered(self, {Collective::kReducescatter, {input}, kFloat16, HVD_AVERAGE});
    expect_values(scattered.results()[0], kFloat16, {share.begin(), share.end()}, 1e-3);
  });
}

TEST_CASE("a float16 sum overflows only if its result does, whichever rank has the large part") {
  const std::size_t times = GENERATE(1, 64 * 3000);
  const std::vector<Values> inputs{{60000, 60000, 1}, {60000, 60000, 2}, {-60000, 1, 40000}};
  run_gpu_job(3, with_or_without_kernels(), [&](GpuRank& self) {
    const Bytes input = encode_floats(kFloat16, repeat(inputs[self.rank], times));
    expect_values(GpuCall(self, {.inputs = {input}, .type = kFloat16}).results()[0], kFloat16,
                  repeat({60000, kInfinity, 40000}, times));
  });
}

TEST_CASE("a float16 product, and the mean that Adasum takes, do not overflow on the way") {
  run_gpu_job(3, with_or_without_kernels(), [](GpuRank& self) {
    const Bytes factor = encode_floats(kFloat16, {self.rank < 2 ? 512 : 0x1p-10});
    GpuCall product(self, {.inputs = {factor}, .type = kFloat16, .op = HVD_PRODUCT});
    expect_values(product.results()[0], kFloat16, {256});
    const Values edges{65504, 0x1p-24};
    GpuCall mean(self,
                 {.inputs = {encode_floats(kFloat16, edges)}, .type = kFloat16, .op = HVD_ADASUM});
    expect_values(mean.results()[0], kFloat16, edges);
  });
}

TEST_CASE("Min and Max pass on a NaN of any rank, and order all other floats") {
  const Machines machines = with_or_without_kernels();
  const DataType type = GENERATE(kFloat16, kBfloat16, kFloat32, kFloat64);
  const std::vector<Values> inputs{{kNan, 1, -kInfinity, -2, 0x1p-24, kInfinity},
                                   {1, -kNan, kInfinity, -3, -0x1p-24, 2},
                                   {2, 2, kNan, -1, 0, -kInfinity}};
  run_gpu_job(3, machines, [&](GpuRank& self) {
    for (const hvd_reduce_op op : {HVD_MIN, HVD_MAX}) {
      const Values expected = op == HVD_MIN ? Values{kNan, kNan, kNan, -3, -0x1p-24, -kInfinity}
                                            : Values{kNan, kNan, kNan, -1, 0x1p-24, kInfinity};
      GpuCall::Spec spec{
          .inputs = {encode_floats(type, inputs[self.rank])}, .type = type, .op = op};
      spec.is_in_place = self.rank == 0;
      expect_values(GpuCall(self, spec).results()[0], type, expected);
      spec.kind = Collective::kReducescatter;
      spec.is_in_place = false;
      const auto own = expected.begin() + (2L * self.rank);
      expect_values(GpuCall(self, spec).results()[0], type, {own, own + 2});
    }
  });
}

}  // namespace
}  // namespace hvd::testing
