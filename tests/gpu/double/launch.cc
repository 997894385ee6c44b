#include "launch.h"

#include <array>

#include "backends/gpu/kernels/adasum.h"
#include "backends/gpu/kernels/pack.h"
#include "memory.h"

namespace simgpu {
namespace {

namespace kernels = hvd::kernels;
using kernels::Encoding;
using kernels::Format;

std::size_t size_of(Format format) {
  constexpr std::array<std::size_t, 13> kSizes{1, 1, 2, 2, 4, 4, 8, 8, 2, 2, 4, 8, 16};
  const auto index = static_cast<std::size_t>(format);
  require(index < kSizes.size(), "there is no format ", index);
  return kSizes[index];
}

// Checks an array, and points `address` at where its bytes really are.
Range translate(std::uint64_t& address, std::uint64_t count, std::size_t size, int device) {
  Range range = device_range(address, count * size, device, size);
  address = address_of(range.data());
  return range;
}

template <auto Kernel, typename Arguments>
void enqueue_kernel(Stream& stream, unsigned blocks, const Arguments& arguments,
                    const std::vector<Range>& ranges) {
  // The ranges keep the bytes alive, even if they are wrongly freed.
  enqueue(stream, [blocks, arguments, ranges] {
    // Run the blocks in reverse, since a kernel must not depend on their order.
    for (unsigned block = blocks; block-- > 0;) {
      for (unsigned index = kernels::kBlockThreads; index-- > 0;) Kernel(arguments, {block, index});
    }
    return true;
  });
  ++counter("launches");
}

}  // namespace

void launch_pack(Stream& stream, unsigned blocks, const void* arguments) {
  using Batch = kernels::PackArguments;
  Batch batch = *static_cast<const Batch*>(arguments);
  require(batch.tensor_count >= 1 && batch.tensor_count <= Batch::kMaxTensors, "a batch of ",
          batch.tensor_count, " tensors");
  const std::uint32_t total = batch.ends[batch.tensor_count - 1];
  require(total <= Batch::kMaxElements && total <= std::uint64_t{blocks} * Batch::kElementsPerBlock,
          blocks, " blocks do not cover ", total, " elements");
  const std::size_t size = batch.is_vectorized ? 16 : size_of(batch.format);
  const bool is_search = batch.encoding == Encoding::kFlags;
  const bool has_flags = is_search || batch.encoding == Encoding::kScaledIfFlagged;
  const bool is_widened = batch.format == Format::kInt16 || batch.format == Format::kUint16 ||
                          (size == 2 && batch.encoding != Encoding::kPlain && !has_flags);
  const Range flat =
      translate(batch.flat, is_search ? 0 : total, is_widened ? 4 : size, stream.device);
  require(has_flags == (batch.flags != 0), "the flags do not suit the encoding");
  const std::uint64_t last_flag = (batch.first_element + total - 1) / Batch::kElementsPerFlag;
  const Range flags = translate(batch.flags, has_flags ? last_flag + 1 : 0, 1, stream.device);
  require(!flags.overlaps(flat), "the flags overlap the flat buffer");

  std::vector<Range> ranges;
  for (std::uint32_t tensor = 0, start = 0; tensor < batch.tensor_count; ++tensor) {
    const std::uint32_t end = batch.ends[tensor];
    require(end >= start, "tensor ", tensor, " ends before it starts");
    const Range range = translate(batch.tensors[tensor], end - start, size, stream.device);
    const bool is_in_place = !is_widened && range.address == flat.address + (start * size);
    require(is_in_place || !range.overlaps(flat), "tensor ", tensor, " overlaps the flat buffer");
    ranges.push_back(range);
    start = end;
  }
  std::vector<Range> all = ranges;
  all.insert(all.end(), {flat, flags});
  enqueue_kernel<kernels::pack>(stream, blocks, batch, all);

  ++counter(batch.is_unpack ? "unpack_launches" : "pack_launches");
  const std::string_view what = batch.is_unpack ? "an unpack kernel" : "a pack kernel";
  for (const Range& range : ranges) (batch.is_unpack ? note_write : note_read)(stream, range, what);
  (batch.is_unpack ? note_read : note_write)(stream, flat, what);
  (is_search ? note_write : note_read)(stream, flags, what);
}

void launch_adasum(Stream& stream, unsigned blocks, const void* arguments) {
  using Call = kernels::AdasumArguments;
  Call call = *static_cast<const Call*>(arguments);
  require(call.lanes >= 1 && call.lanes <= std::uint64_t{blocks} * kernels::kBlockThreads, blocks,
          " blocks do not suit ", call.lanes, " lanes");
  require(call.format >= Format::kBfloat16 && call.format <= Format::kFloat64,
          "the Adasum kernel does not take this format");
  const bool is_fold = call.step == Call::Step::kFold;
  const bool is_combine = call.step == Call::Step::kCombine;
  std::uint64_t sum_count = is_combine ? 1 : call.lanes;
  if (is_fold) sum_count = std::max(sum_count, call.count);

  const std::uint64_t count = is_fold ? 0 : call.count;
  const Range a = translate(call.a, count, size_of(call.format), stream.device);
  const Range b = translate(call.b, count, size_of(call.format), stream.device);
  const Range sums = translate(call.sums, sum_count * 3, sizeof(double), stream.device);
  require(!sums.overlaps(a) && !sums.overlaps(b), "the sums overlap a vector");
  enqueue_kernel<kernels::adasum>(stream, blocks, call, {a, b, sums});

  ++counter("adasum_launches");
  const std::string_view what = "an Adasum kernel";
  (is_combine ? note_write : note_read)(stream, a, what);
  note_read(stream, b, what);
  (is_combine ? note_read : note_write)(stream, sums, what);
}

}  // namespace simgpu
