#include "backends/algorithms/averages.h"

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <optional>
#include <vector>

#include "backends/reduce/integers.h"

namespace hvd {
namespace {

// An integer average sums this many bytes of accumulators at a time. Within a host they then stay
// in the cache, and between hosts they are enough to hide the latency.
constexpr std::size_t kHostWindowBytes = std::size_t{256} << 10;
constexpr std::size_t kNetworkWindowBytes = std::size_t{8} << 20;

// The bits of a float16. Without the sign bit, they compare as the magnitudes do.
using Half = std::uint16_t;
constexpr Half kMagnitude = 0x7fff;
constexpr Half kInfinity = 0x7c00;
// The ranks agree on one byte for each block, which says whether to send the block again.
constexpr std::size_t kBlockBytes = 512;

// An allreduce has one part, which every rank gets. A reducescatter has one for each rank.
struct Transfer {
  Backend* backend;
  std::optional<int> scatters_to;  // Our own rank, for a reducescatter.

  int own_part() const { return scatters_to.value_or(0); }
  void run(const InputSpans& input, const Partition& parts, const OutputSpans& output,
           const Reduction& reduction) const {
    if (!scatters_to) return backend->allreduce(input, output, reduction);
    backend->reducescatter(input, parts, output, reduction);
  }
  // Returns the result, which lies in `input` or in `room`.
  std::byte* run(std::span<std::byte> input, const Partition& parts, std::vector<std::byte>& room,
                 const Reduction& reduction) const {
    const std::span output = scatters_to ? borrow(room, parts.part(own_part()).size) : input;
    run({input.data(), input.size()}, parts, {output.data(), output.size()}, reduction);
    return output.data();
  }
};

void average_integers(const Transfer& transfer, const InputSpans& input, const Partition& parts,
                      const OutputSpans& output, const Reduction& average) {
  const Accumulator accumulator = accumulator_for(average);
  const std::size_t width = size_of(average.type);
  const std::size_t growth = size_of(accumulator) / width;
  const std::size_t window_bytes =
      transfer.backend->traits().is_within_host ? kHostWindowBytes : kNetworkWindowBytes;
  const std::size_t stride =
      std::max(kCacheLine, whole_lines(window_bytes / growth / parts.count()));
  std::vector<std::byte> wide;
  std::vector<std::byte> room;
  for (std::size_t pass = 0; pass < count_passes(parts.largest(), stride); ++pass) {
    Partition wide_parts;
    for (int part = 0; part < parts.count(); ++part) {
      wide_parts.add(window(parts.part(part), pass, stride).size * growth);
    }
    wide.resize(wide_parts.total());
    for (int part = 0; part < parts.count(); ++part) {
      std::byte* to = wide.data() + wide_parts.part(part).offset;
      input.for_each(window(parts.part(part), pass, stride), [&](const std::byte* from, Range run) {
        widen_integers(from, to + run.offset * growth, run.size / width, average);
      });
    }
    const std::byte* sums = transfer.run(wide, wide_parts, room, sum_of(accumulator));
    output.for_each(window({0, output.size()}, pass, stride), [&](std::byte* to, Range run) {
      narrow_integers(sums + run.offset * growth, to, run.size / width, average);
    });
  }
}

// Within a host, float16 is summed in float32.
bool sums_in_float16(const Backend& backend, const Reduction& reduction) {
  return reduction.type == DataType::kFloat16 && reduction.op == ReduceOp::kAverage &&
         !backend.traits().is_within_host;
}

// Infinity and NaN count as the largest.
Half largest_magnitude(const std::byte* halves, std::size_t bytes) {
  std::int16_t largest = 0;  // Signed, since every x86 processor has a SIMD maximum for those.
  for (std::size_t offset = 0; offset < bytes; offset += sizeof(Half)) {
    Half bits = 0;
    std::memcpy(&bits, halves + offset, sizeof(bits));
    largest = std::max(largest, static_cast<std::int16_t>(bits & kMagnitude));
  }
  return static_cast<Half>(largest);
}

// For each part, the blocks in which some rank has an element that is too large to sum.
std::vector<std::vector<Range>> agree_on_large_blocks(Backend& backend, const InputSpans& input,
                                                      const Partition& parts, int ranks) {
  // Divide by twice the number of ranks, since every step of the sum may round up.
  const float largest_safe = 65504.0F / static_cast<float>(2 * ranks);
  Half limit = 0;
  narrow_to_halves(DataType::kFloat16, {&largest_safe, 1}, reinterpret_cast<std::byte*>(&limit));
  const auto for_each_block = [&](auto visit) {
    for (int part = 0; part < parts.count(); ++part) {
      const Range range = parts.part(part);
      for (std::size_t index = 0; index < count_passes(range.size, kBlockBytes); ++index) {
        visit(part, window(range, index, kBlockBytes));
      }
    }
  };
  std::vector<std::byte> flags;
  for_each_block([&](int /*part*/, Range block) {
    std::byte& flag = flags.emplace_back();
    input.for_each(block, [&](const std::byte* halves, Range run) {
      if (largest_magnitude(halves, run.size) > limit) flag = std::byte{1};
    });
  });
  backend.allreduce({flags.data(), flags.size()}, {flags.data(), flags.size()},
                    {DataType::kUint8, ReduceOp::kMax});
  std::vector<std::vector<Range>> blocks(parts.count());
  auto flag = flags.begin();
  for_each_block([&](int part, Range block) {
    if (*flag++ != std::byte{0}) blocks[part].push_back(block);
  });
  return blocks;
}

// Only elements that overflowed take the float32 result. So an element's result does not depend on
// the other elements in its block.
void average_halves(const Transfer& transfer, const InputSpans& input, const Partition& parts,
                    const OutputSpans& output, const Reduction& average) {
  const auto blocks = agree_on_large_blocks(*transfer.backend, input, parts, average.divisor);
  std::vector<float> wide;
  Partition wide_parts;
  for (const std::vector<Range>& of_part : blocks) {
    for (const Range block : of_part) {
      input.for_each(block, [&](const std::byte* halves, Range run) {
        const std::size_t count = run.size / sizeof(Half);
        wide.resize(wide.size() + count);
        widen_halves(DataType::kFloat16, halves, std::span(wide).last(count));
      });
    }
    wide_parts.add(std::span(wide).size_bytes() - wide_parts.total());
  }
  transfer.run(input, parts, output, average);
  if (wide.empty()) return;

  Reduction in_float32 = average;
  in_float32.type = DataType::kFloat32;
  std::vector<std::byte> room;
  const auto* mean = reinterpret_cast<const float*>(
      transfer.run(std::as_writable_bytes(std::span(wide)), wide_parts, room, in_float32));
  const std::size_t start = parts.part(transfer.own_part()).offset;
  for (const Range block : blocks[transfer.own_part()]) {
    output.for_each({block.offset - start, block.size}, [&](std::byte* halves, Range run) {
      for (std::byte* half = halves; half < halves + run.size; half += sizeof(Half), ++mean) {
        if (largest_magnitude(half, sizeof(Half)) < kInfinity) continue;
        narrow_to_halves(DataType::kFloat16, {mean, 1}, half);
      }
    });
  }
}

// Returns null for a reduction that the backend computes correctly by itself.
auto* method_for(const Backend& backend, const Reduction& reduction) {
  if (accumulator_for(reduction) != Accumulator::kNone) return &average_integers;
  return sums_in_float16(backend, reduction) ? &average_halves : nullptr;
}

}  // namespace

void allreduce(Backend& backend, const InputSpans& input, const OutputSpans& output,
               const Reduction& reduction) {
  auto* average = method_for(backend, reduction);
  if (average == nullptr) return backend.allreduce(input, output, reduction);
  Partition whole;
  whole.add(input.size());
  average({&backend, std::nullopt}, input, whole, output, reduction);
}

void reducescatter(Backend& backend, int rank, const InputSpans& input, const Partition& parts,
                   const OutputSpans& output, const Reduction& reduction) {
  auto* average = method_for(backend, reduction);
  if (average == nullptr) return backend.reducescatter(input, parts, output, reduction);
  average({&backend, rank}, input, parts, output, reduction);
}

bool may_have_overflowed(const Backend& backend, std::string_view result,
                         const Reduction& reduction) {
  return sums_in_float16(backend, reduction) &&
         largest_magnitude(bytes_of(result), result.size()) >= kInfinity;
}

}  // namespace hvd
