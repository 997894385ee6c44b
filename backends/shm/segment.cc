#include "backends/shm/segment.h"

#include <linux/futex.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <climits>
#include <ctime>

#include "common/error.h"

namespace hvd {

// std::atomic::wait will not do: it uses private futexes, which do not cross processes.

void Futex::wake_all() {
  ++notifications_;
  ::syscall(SYS_futex, &notifications_, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

void Futex::sleep(std::uint32_t seen, Deadline deadline) {
  const std::chrono::nanoseconds left = deadline.remaining();
  const timespec timeout{.tv_sec = left.count() / std::nano::den,
                         .tv_nsec = left.count() % std::nano::den};
  ::syscall(SYS_futex, &notifications_, FUTEX_WAIT, seen, deadline.is_never() ? nullptr : &timeout,
            nullptr, 0);
}

Descriptor create_shared_file(const char* label, std::size_t bytes) {
  Descriptor file = Descriptor::checked(::memfd_create(label, MFD_CLOEXEC), "create a memfd");
  // A new memfd has mode 0777. If a sandbox forbids changing that, /proc still keeps other users
  // out.
  ::fchmod(file.get(), S_IRUSR | S_IWUSR);
  resize_shared_file(file, bytes);
  return file;
}

void resize_shared_file(const Descriptor& file, std::size_t bytes) {
  // Growing a file past this limit would raise SIGXFSZ, and kill the user's process.
  rlimit limit{};
  if (::getrlimit(RLIMIT_FSIZE, &limit) == 0 && limit.rlim_cur < bytes) {
    throw system_error("create shared memory under this `ulimit -f`", EFBIG);
  }
  if (::ftruncate(file.get(), static_cast<off_t>(bytes)) != 0) {
    throw system_error("size a memfd");
  }
}

std::size_t whole_pages(std::size_t bytes) {
  const auto page = static_cast<std::size_t>(::getpagesize());
  return count_passes(bytes, page) * page;
}

Mapping::Mapping(const Descriptor& file, std::size_t bytes) : bytes_(bytes) {
  const int flags = file ? MAP_SHARED : MAP_PRIVATE | MAP_ANONYMOUS;
  void* base = ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, flags, file.get(), 0);
  if (base == MAP_FAILED) throw system_error("map shared memory");
  base_ = static_cast<std::byte*>(base);
  // A forked data loader that outlives the job should not keep the memory alive.
  ::madvise(base, bytes, MADV_DONTFORK);
}

Mapping::~Mapping() { ::munmap(base_, bytes_); }

namespace {

// A step then stays within a core's L2 cache, and is long enough to hide its one wait.
constexpr std::size_t kBestSlotCapacity = std::size_t{256} << 10;
// A slot has a window for each rank. With many ranks it grows, so that each window is still long
// enough for the processor to prefetch it, and a step outweighs polling all ranks.
constexpr std::size_t kShortestWindow = std::size_t{16} << 10;
constexpr std::size_t kLargestSlotCapacity = std::size_t{1} << 20;

}  // namespace

Segment::Shape Segment::Shape::for_ranks(int ranks) {
  const std::size_t wanted =
      std::clamp(ranks * kShortestWindow, kBestSlotCapacity, kLargestSlotCapacity);
  return {ranks, std::max(wanted, smallest(ranks).slot_capacity)};
}

Descriptor Segment::create_file(Shape shape) {
  return create_shared_file("hvd", total_bytes(shape));
}

Segment::Segment(const Descriptor& file, Shape shape)
    : shape_(shape),
      mapping_(file, total_bytes(shape)),
      first_slot_(mapping_.base() + whole_pages(sizeof(Header))),
      rank_bytes_(rank_bytes(shape)) {}

Segment::Segment(Shape shape) : Segment(Descriptor(), shape) {}

void Segment::place_slots(int rank) const {
  for (const std::uint32_t step : {0, 1}) reinterpret_cast<SlotHead*>(slot(rank, step))->stamp = 0;
}

void Segment::add_cpus(const std::vector<int>& cpus) const {
  for (const int cpu : cpus) header().cpus.at(cpu / 64) |= std::uint64_t{1} << (cpu % 64);
}

int Segment::count_cpus() const {
  int count = 0;
  for (const auto& word : header().cpus) count += std::popcount(word.load());
  return count;
}

std::size_t Segment::total_bytes(Shape shape) {
  return whole_pages(sizeof(Header)) + rank_bytes(shape) * shape.ranks;
}

}  // namespace hvd
