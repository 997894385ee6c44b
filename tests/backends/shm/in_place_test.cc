// Reductions of tensors that lie in the ranks' shared heaps.
#include <sys/mman.h>

#include <catch2/catch.hpp>
#include <numeric>
#include <random>

#include "backends/shm/attach.h"
#include "reference.h"
#include "team.h"

namespace hvd::testing {
namespace {

constexpr std::size_t kKiB = 1024;

// Ranks with heaps of their own, which attach as those of a real job do.
struct Host {
  explicit Host(int size) : ranks(size), heaps(size), backends(size) {
    run_ranks(size, [&](int rank) {
      Group group = ranks.world(rank);
      group.heap = heaps[rank] = std::make_shared<SharedHeap>();
      backends[rank] = attach_shared_memory(group, Segment::Shape::for_ranks(size), {}).backend;
    });
  }

  JoinedRanks ranks;
  std::vector<std::shared_ptr<SharedHeap>> heaps;
  std::vector<std::unique_ptr<ShmBackend>> backends;
};

// Tensors that start in the middle of a page, some in the heap and some not.
class Tensors {
 public:
  explicit Tensors(SharedHeap& heap) : heap_(&heap) {}
  Tensors(const Tensors&) = delete;
  Tensors& operator=(const Tensors&) = delete;
  ~Tensors() {
    for (std::byte* block : blocks_) heap_->free(block);
  }

  void add(std::size_t bytes, bool is_shared, std::size_t skipped = 0) {
    std::byte* start = is_shared ? blocks_.emplace_back(heap_->allocate(skipped + bytes + 1))
                                 : private_.emplace_back(skipped + bytes).data();
    spans.add(start + skipped, bytes);
  }
  InputSpans as_input() const { return {spans, {0, spans.size()}}; }
  void write(const Bytes& bytes) const { unpack(bytes.data(), spans, {0, spans.size()}); }
  Bytes read() const {
    Bytes bytes(spans.size());
    pack(as_input(), {0, bytes.size()}, bytes.data());
    return bytes;
  }

  OutputSpans spans;

 private:
  SharedHeap* heap_;
  std::vector<std::byte*> blocks_;
  std::vector<Bytes> private_;
};

// The inputs of all ranks, and their sum in rank order, which depends on that order.
std::pair<std::vector<Bytes>, Bytes> noisy_sum(int ranks, std::size_t bytes, int seed) {
  std::vector<Bytes> inputs;
  std::vector<float> sum(bytes / sizeof(float));
  for (int rank = 0; rank < ranks; ++rank) {
    inputs.push_back(noisy_floats(DataType::kFloat32, sum.size(), seed * ranks + rank));
    const std::vector<double> values = decode_floats(DataType::kFloat32, inputs.back());
    for (std::size_t at = 0; at < sum.size(); ++at) sum[at] += static_cast<float>(values[at]);
  }
  return {inputs, encode_floats(DataType::kFloat32, {sum.begin(), sum.end()})};
}

TEST_CASE("a sum has the same bits, whichever of its tensors are shared on whichever rank") {
  const int size = GENERATE(2, 3, 5);
  Host host(size);
  for (int seed = 0; seed < 12; ++seed) {
    std::mt19937 common(seed);
    std::vector<std::size_t> sizes(1 + common() % 5);
    for (std::size_t& bytes : sizes) bytes = 4 * (common() % 3 == 0 ? 3 : 1 + common() % 60'000);
    sizes.push_back(128 * kKiB + 4);
    std::ranges::shuffle(sizes, common);
    const std::size_t total = std::accumulate(sizes.begin(), sizes.end(), std::size_t{0});
    const auto example = noisy_sum(size, total, seed);
    Partition parts;
    for (int rank = 1; rank < size; ++rank) parts.add(common() % 4 * (total / 16 / size) * 4);
    parts.add(total - parts.total());

    INFO(size << " ranks, seed " << seed);
    CHECK_NOTHROW(run_ranks(size, [&](int rank) {
      const auto& [inputs, sum] = example;
      std::mt19937 own(seed * size + rank);
      const auto add = [&](Tensors& tensors, std::size_t bytes) {
        tensors.add(bytes, own() % (4 * size) != 0, own() % 100 * 4);
      };
      Tensors input(*host.heaps[rank]);
      Tensors output(*host.heaps[rank]);
      Tensors share(*host.heaps[rank]);
      for (const std::size_t bytes : sizes) {
        add(input, bytes);
        add(output, bytes);
      }
      const Range part = parts.part(rank);
      add(share, part.size / 8 * 4);
      add(share, part.size - share.spans.size());
      input.write(inputs[rank]);

      Backend& backend = *host.backends[rank];
      backend.reducescatter(input.as_input(), parts, share.spans, {});
      expect_equal(share.read(), std::span(sum).subspan(part.offset, part.size), "reducescatter");
      backend.allreduce(input.as_input(), output.spans, {});
      expect_equal(output.read(), sum, "allreduce");
      expect_equal(input.read(), inputs[rank], "the input");
      backend.allreduce(input.as_input(), input.spans, {});
      expect_equal(input.read(), sum, "allreduce in place");
    }));
  }
}

TEST_CASE("every reduction of every type is right in place") {
  constexpr int kSize = 3;
  Host host(kSize);
  for (const DataType type : all_types()) {
    for (const Reduction& reduction : all_reductions(type, kSize)) {
      // The algorithms above the backends turn these into sums.
      if (!is_float(type) && reduction.op == ReduceOp::kAverage) continue;
      const auto few = exact_inputs(reduction, kSize, 1001);
      const auto repeat = [](const Bytes& bytes) {
        Bytes many;
        while (many.size() < 128 * kKiB) many.insert(many.end(), bytes.begin(), bytes.end());
        return many;
      };
      const Bytes expected = repeat(reduce_plainly(few, reduction));
      CHECK_NOTHROW(run_ranks(kSize, [&](int rank) {
        Tensors tensor(*host.heaps[rank]);
        tensor.add(expected.size(), true);
        tensor.write(repeat(few[rank]));
        host.backends[rank]->allreduce(tensor.as_input(), tensor.spans, reduction);
        expect_equal(tensor.read(), expected, describe(reduction));
      }));
    }
  }
}

TEST_CASE("shared tensors take two steps, and others no more steps as the ranks grow") {
  const int size = GENERATE(2, 8, 32);
  constexpr std::size_t kBytes = 2048 * kKiB;
  Host host(size);
  CHECK_NOTHROW(run_ranks(size, [&](int rank) {
    ShmBackend& backend = *host.backends[rank];
    for (const bool is_shared : {true, false}) {
      Tensors tensor(*host.heaps[rank]);
      tensor.add(kBytes, is_shared);
      backend.allreduce(tensor.as_input(), tensor.spans, {});  // This one maps the heaps.
      const Lockstep::Counts before = backend.counts();
      backend.allreduce(tensor.as_input(), tensor.spans, {});
      const std::uint64_t steps = backend.counts().steps - before.steps;
      expect(is_shared ? steps == 2 : steps <= 2 + kBytes / (256 * kKiB), std::to_string(steps));
    }
  }));
}

TEST_CASE("a peer that goes on after a failure changes no tensor, and gets no result") {
  Host host(2);
  std::array<Tensors, 2> tensors{Tensors(*host.heaps[0]), Tensors(*host.heaps[1])};
  for (Tensors& each : tensors) each.add(256 * kKiB, true);
  const auto sum = [&](int rank) {
    host.backends[rank]->allreduce(tensors.at(rank).as_input(), tensors.at(rank).spans, {});
  };
  run_ranks(2, sum);
  // Rank 0 has said where its tensor is, and gives up. Its program then uses the tensor.
  host.backends[0]->abort(Error(ErrorKind::kJobFailed, "a third rank has died"));
  CHECK_THROWS_WITH(sum(0), "a third rank has died");
  const Bytes committed = random_bytes(256 * kKiB, 0);
  tensors[0].write(committed);
  // Only now does rank 1 see the offer, and sum its half.
  CHECK_THROWS_WITH(sum(1), Catch::Contains("lost shared memory"));
  CHECK(tensors[0].read() == committed);
}

TEST_CASE("a rank touches the pages of its own slots only, which puts them on its NUMA node") {
  const auto shape = Segment::Shape::for_ranks(40);
  const Segment segment(Segment::create_file(shape), shape);
  const auto is_resident = [](std::byte* address) {
    unsigned char state = 0;
    const std::size_t page = whole_pages(1);
    REQUIRE(::mincore(address - reinterpret_cast<std::uintptr_t>(address) % page, 1, &state) == 0);
    return (state & 1) != 0;
  };
  for (int rank = 0; rank < shape.ranks; ++rank) {
    segment.place_slots(rank);
    CHECK((is_resident(segment.slot(rank, 0)) && is_resident(segment.slot(rank, 1))));
    if (rank + 1 == shape.ranks) break;
    const std::byte* end = segment.slot(rank, 1) + sizeof(Segment::SlotHead) + shape.slot_capacity;
    const auto page_of = [](const std::byte* at) { return std::uintptr_t(at) / whole_pages(1); };
    CHECK(page_of(end - 1) < page_of(segment.slot(rank + 1, 0)));
  }
}

}  // namespace
}  // namespace hvd::testing
