// A block of the shared heap must behave as ordinary memory, whatever peers and children do.
#include "backends/shm/shared_heap.h"

#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <catch2/catch.hpp>
#include <fstream>
#include <sstream>

#include "backends/shm/segment.h"
#include "common/scope_exit.h"

namespace hvd::testing {
namespace {

constexpr std::size_t kBytes = 300'000;

bool holds(const std::byte* block, int value) {
  return std::all_of(block, block + kBytes,
                     [=](std::byte each) { return each == std::byte(value); });
}

void fill(std::byte* block, int value) { std::fill_n(block, kBytes, std::byte(value)); }

TEST_CASE("a peer that maps the heap sees each block at its offset") {
  SharedHeap heap;
  std::byte* first = heap.allocate(kBytes);
  std::byte* second = heap.allocate(kBytes);
  fill(first, 1);
  const Mapping peer(heap.open_file(heap.file().number), heap.file().bytes);
  fill(peer.base() + heap.offset_of(second, kBytes).value(), 2);
  CHECK(holds(peer.base() + heap.offset_of(first, kBytes).value(), 1));
  CHECK(holds(second, 2));
  CHECK(heap.offset_of(second + 5, 10) == *heap.offset_of(second, 1) + 5);
  CHECK_FALSE(heap.offset_of(second + 5, whole_pages(kBytes)));
  const std::byte on_stack{};
  CHECK_FALSE(heap.offset_of(&on_stack, 1));
  CHECK_FALSE(heap.offset_of(nullptr, 1));
}

TEST_CASE("a freed block returns its pages, and its range of the file is used again") {
  SharedHeap heap;
  std::byte* kept = heap.allocate(kBytes);
  heap.free(heap.allocate(8 * kBytes));
  const SharedHeap::File file = heap.file();
  fill(kept, 1);
  for (std::size_t bytes = 1; bytes < 8 * kBytes; bytes *= 3) heap.free(heap.allocate(bytes));
  CHECK(heap.file() == file);
  CHECK(holds(kept, 1));
  heap.free(kept);
  struct stat status{};
  REQUIRE(::fstat(heap.open_file(heap.file().number).get(), &status) == 0);
  CHECK(status.st_blocks * 512 < 4 << 20);
  CHECK_THROWS_WITH(heap.free(kept), Catch::Contains("freed already"));
}

TEST_CASE("a size that the host could never provide is refused at once") {
  SharedHeap heap;
  const std::size_t bytes = GENERATE(std::size_t{1} << 62, SIZE_MAX);
  CHECK_THROWS_WITH(heap.allocate(bytes), Catch::Contains("cannot allocate"));
}

TEST_CASE("a block that cannot be shared is private memory") {
  rlimit usual{};
  REQUIRE(::getrlimit(RLIMIT_FSIZE, &usual) == 0);
  SharedHeap heap;
  std::byte* block = nullptr;
  {
    const rlimit tight{.rlim_cur = 4096, .rlim_max = usual.rlim_max};
    const ScopeExit restore([&] { ::setrlimit(RLIMIT_FSIZE, &usual); });
    ::setrlimit(RLIMIT_FSIZE, &tight);
    block = heap.allocate(kBytes);
  }
  fill(block, 1);
  CHECK(holds(block, 1));
  CHECK_FALSE(heap.offset_of(block, 1));
}

TEST_CASE("a revoked block keeps its contents, and a peer's late writes do not reach it") {
  SharedHeap heap;
  std::byte* block = heap.allocate(kBytes);
  fill(block, 1);
  const SharedHeap::File file = heap.file();
  const Mapping peer(heap.open_file(heap.file().number), file.bytes);
  const std::uint64_t offset = heap.offset_of(block, kBytes).value();
  heap.revoke();
  CHECK(reinterpret_cast<const SharedHeap::Header*>(peer.base())->is_revoked);
  CHECK(holds(peer.base() + offset, 0));  // The file's memory has been given back.
  CHECK_THROWS(heap.open_file(file.number));
  std::byte* later = heap.allocate(kBytes);
  fill(later, 3);
  fill(peer.base() + offset, 2);
  CHECK(holds(block, 1));
  CHECK(holds(later, 3));
  CHECK_FALSE(heap.offset_of(block, 1));
  CHECK(heap.offset_of(later, 1));
  CHECK(heap.file().number != file.number);
}

TEST_CASE("a forked child gets the contents of that moment, and shares nothing") {
  SharedHeap heap;
  std::byte* block = heap.allocate(kBytes);
  // The second fork finds the copy that was made for the first.
  for (const int value : {1, 2}) {
    fill(block, value);
    std::array<int, 2> pipe{};
    REQUIRE(::pipe(pipe.data()) == 0);
    const Descriptor from_parent(pipe[0]);
    Descriptor to_child(pipe[1]);
    heap.before_fork();
    const pid_t child = ::fork();
    if (child == 0) {
      heap.after_fork_in_child();
      to_child.close();
      char ignored = 0;
      const bool is_right = ::read(from_parent.get(), &ignored, 1) == 0 && holds(block, value);
      fill(block, 8);
      std::ostringstream maps;
      maps << std::ifstream("/proc/self/maps").rdbuf();
      ::_exit(is_right && maps.str().find("hvd-heap") == std::string::npos ? 0 : 1);
    }
    heap.after_fork_in_parent();
    fill(block, 9);
    to_child.close();
    int status = -1;
    REQUIRE(::waitpid(child, &status, 0) == child);
    CHECK(status == 0);
    CHECK(holds(block, 9));
    CHECK(heap.offset_of(block, kBytes));
  }
}

}  // namespace
}  // namespace hvd::testing
