// Uses hvd.hpp as a program does, as three ranks under horovodrun.
#include <array>
#include <catch2/catch.hpp>
#include <hvd.hpp>
#include <numeric>

namespace {

using Catch::Matchers::Contains;
using Ints = std::vector<int>;

struct Half {
  std::uint16_t bits;
};

}  // namespace

template <>
inline constexpr hvd_dtype hvd::kDtype<Half> = HVD_FLOAT16;

namespace {

static_assert(hvd::kDtype<bool> == HVD_BOOL && hvd::kDtype<std::int8_t> == HVD_INT8 &&
              hvd::kDtype<std::uint16_t> == HVD_UINT16 && hvd::kDtype<int> == HVD_INT32 &&
              hvd::kDtype<long long> == HVD_INT64 && hvd::kDtype<std::size_t> == HVD_UINT64);
// Whether char is signed depends on the processor, and ranks must agree.
static_assert(hvd::kDtype<char> == HVD_UINT8);
static_assert(!hvd::Element<long double> && !hvd::Element<int*>);
// A temporary would be gone while the operation runs.
static_assert(!std::is_constructible_v<hvd::Tensor, Ints> &&
              !std::is_constructible_v<hvd::Tensor, int>);
static_assert(std::is_constructible_v<hvd::Tensor, std::span<int>>);
static_assert(!std::is_constructible_v<hvd::Tensor, std::vector<bool>&>);

struct InJob {
  hvd::Job job;
  int rank = hvd::rank();
};

template <typename Action>
hvd_status status_of(Action action) {
  try {
    action();
    return HVD_OK;
  } catch (const hvd::Error& error) {
    return error.status();
  }
}

TEST_CASE_METHOD(InJob, "a vector in shared memory is reduced like any other") {
  std::vector<int, hvd::SharedAllocator<int>> values(100'000, rank);
  values.push_back(rank);
  hvd::allreduce(values, {.op = HVD_SUM});
  CHECK(std::ranges::count(values, 3) == 100'001);
  CHECK_THROWS_AS(values.reserve(values.max_size()), std::bad_alloc);
}

TEST_CASE("a Job leaves only a job that it has joined") {
  CHECK(status_of(hvd::rank) == HVD_ERROR_NOT_INITIALIZED);
  {
    const hvd::Job outer;
    {
      const hvd::Job inner;
    }
    CHECK(hvd::size() == 3);
    hvd::barrier();
  }
  CHECK(hvd_is_initialized() == 0);
}

TEST_CASE_METHOD(InJob, "numbers, arrays, spans and groups are reduced") {
  double mean = rank;
  hvd::allreduce(mean);
  CHECK(mean == 1);

  const std::array input{rank, 1};
  Ints output(3, -1);
  hvd::allreduce(hvd::Tensor(input).into(std::span(output).last(2)),
                 {.op = HVD_SUM, .postscale = 2});
  CHECK(output == Ints{-1, 6, 6});

  Half one{0x3c00};
  std::complex<float> turn(0, 1);
  hvd::grouped_allreduce({one, turn, output}, {.name = "group", .op = HVD_SUM});
  CHECK(one.bits == 0x4200);  // 3.0
  CHECK(turn == std::complex<float>(0, 3));
  CHECK(output == Ints{-3, 18, 18});
}

TEST_CASE_METHOD(InJob, "rows are gathered, exchanged and scattered") {
  Ints result;
  const Ints own(2 * rank, rank);
  hvd::allgather(hvd::Tensor(own).shaped({rank, 2}), result);
  CHECK(result == Ints{1, 1, 2, 2, 2, 2});

  const Ints parts{10 * rank, 10 * rank + 1, 10 * rank + 2};
  hvd::alltoall(parts, result);
  CHECK(result == Ints{rank, 10 + rank, 20 + rank});
  const std::array<std::int64_t, 3> send_rows{0, 3, 0};
  std::array<std::int64_t, 3> received_rows{};
  hvd::alltoall(parts, result, {send_rows, received_rows});
  CHECK(result == (rank == 1 ? Ints{0, 1, 2, 10, 11, 12, 20, 21, 22} : Ints{}));
  CHECK(received_rows[2] == (rank == 1 ? 3 : 0));

  Ints matrix(8);
  std::iota(matrix.begin(), matrix.end(), 0);
  result.resize(2 * hvd::share_of_rows(4));
  hvd::reducescatter(hvd::Tensor(matrix).shaped({4, 2}).into(result), {.op = HVD_SUM});
  CHECK(result == std::array{Ints{0, 3, 6, 9}, Ints{12, 15}, Ints{18, 21}}[rank]);
}

TEST_CASE_METHOD(InJob, "text is broadcast, passed on, and a rank joins") {
  std::string text = "rank " + std::to_string(rank);
  hvd::send(text, (rank + 1) % 3);
  hvd::recv(text, (rank + 2) % 3);
  hvd::broadcast(text, 2);
  CHECK(text == "rank 1");

  int ranks_with_work = 1;
  if (rank > 0) hvd::allreduce(ranks_with_work, {.op = HVD_SUM});
  CHECK(hvd::join() > 0);
  CHECK(ranks_with_work == (rank > 0 ? 2 : 1));
}

TEST_CASE_METHOD(InJob, "a Request is pending until all ranks call, and its destructor waits") {
  int late = 1;
  hvd::Request request;
  if (rank == 0) {
    request = hvd::allreduce_async(late, {.name = "late", .op = HVD_SUM});
    CHECK_FALSE(request.wait_for(std::chrono::milliseconds(-1)));
    CHECK_FALSE(request.is_finished());
  }
  hvd::barrier();
  if (rank > 0) request = hvd::allreduce_async(late, {.name = "late", .op = HVD_SUM});
  {
    const hvd::Request taken = std::exchange(request, {});
  }
  CHECK(late == 3);
  CHECK(request.is_finished());
  CHECK(request.wait_for(std::chrono::milliseconds(0)));
}

TEST_CASE_METHOD(InJob, "an exception beside a Request that cannot finish hangs nobody") {
  int value = 0;
  if (rank != 0) {
    CHECK(status_of([&] { hvd::recv(value, 0); }) == HVD_ERROR_SHUT_DOWN);
    return;
  }
  const auto fail = [&] {
    const hvd::Request answer = hvd::recv_async(value, 1);
    throw std::range_error("");
  };
  CHECK_THROWS_AS(fail(), std::range_error);
  CHECK(hvd_is_initialized() == 0);
}

TEST_CASE_METHOD(InJob, "a mismatch is thrown once, and the job goes on") {
  Ints uneven(rank + 1);
  hvd::Request request = hvd::allreduce_async(uneven, {.name = "uneven"});
  CHECK_THROWS_WITH(request.wait(), Contains("allreduce.uneven"));
  CHECK_NOTHROW(request.wait());
  CHECK(status_of([&] { hvd::allreduce(uneven); }) == HVD_ERROR_MISMATCH);
  hvd::barrier();
}

TEST_CASE_METHOD(InJob, "a ProcessSet is removed by its destructor, but not during an exception") {
  {
    const hvd::ProcessSet ends({2, 0});
    CHECK(ends.is_member() == (rank != 1));
    int sum = rank;
    if (ends.is_member()) hvd::allreduce(sum, {.op = HVD_SUM, .process_set = ends});
    CHECK(sum == (rank == 1 ? 1 : 2));
  }
  CHECK_THROWS_WITH(hvd::place_in(1), Contains("does not exist"));
  CHECK_THROWS_AS(
      [] {
        const hvd::ProcessSet first({0});
        throw std::range_error("");
      }(),
      std::range_error);
  CHECK(hvd::place_in(1).size == 1);
  hvd::barrier();
}

TEST_CASE_METHOD(InJob, "what would overrun or free a buffer is refused") {
  Ints six(6);
  Ints five(5);
  std::vector<float> floats(6);
  const hvd::Tensor tensor(six);
  const std::array<std::int64_t, 2> too_few{3, 3};
  CHECK_THROWS_WITH(tensor.shaped({4, 2}), Contains("shape"));
  CHECK_THROWS_WITH(tensor.shaped({-2, -3}), Contains("shape"));
  CHECK_THROWS_WITH(tensor.shaped({INT64_MAX, INT64_MAX, 6}), Contains("shape"));
  CHECK_THROWS_WITH(tensor.into(floats), Contains("type"));
  CHECK_THROWS_WITH(hvd::allreduce(tensor.into(five)), Contains("size"));
  CHECK_THROWS_WITH(hvd::grouped_allreduce({floats, tensor.into(five)}), Contains("size"));
  CHECK_THROWS_WITH(hvd::reducescatter(tensor.into(five)), Contains("size"));
  CHECK_THROWS_WITH(hvd::allreduce(std::as_const(six)), Contains("output is NULL"));
  CHECK_THROWS_WITH(hvd::allgather(six, floats), Contains("type"));
  CHECK_THROWS_WITH(hvd::allgather(std::span(six).last(1), six), Contains("within the output"));
  CHECK_THROWS_WITH(hvd::allgather(tensor.on_gpu(0), five), Contains("GPU"));
  CHECK_THROWS_WITH(hvd::alltoall(six, five, {.send_rows = too_few}), Contains("each rank"));
  CHECK_THROWS_WITH(hvd::barrier({.name = std::string("a\0b", 3)}), Contains("NUL"));
  hvd::barrier();
}

}  // namespace
