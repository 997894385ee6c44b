// Counting cores, with folders that stand in for /proc and /sys.
#include "common/cores.h"

#include <sched.h>

#include <catch2/catch.hpp>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <thread>

namespace hvd {
namespace {

namespace fs = std::filesystem;

class FakeRoot {
 public:
  FakeRoot() { REQUIRE(::mkdtemp(root_.data()) != nullptr); }
  FakeRoot(const FakeRoot&) = delete;
  FakeRoot& operator=(const FakeRoot&) = delete;
  ~FakeRoot() { fs::remove_all(root_); }

 protected:
  void write(const std::string& path, const std::string& text) const {
    fs::create_directories(fs::path(root_ + path).parent_path());
    std::ofstream(root_ + path) << text << '\n';
  }
  void mount_v2(const std::string& own_group) const {
    write("/proc/self/mountinfo",
          "22 1 8:1 / / rw - ext4 /dev/sda1 rw\n"
          "30 22 0:26 / /cg rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate");
    write("/proc/self/cgroup", "0::" + own_group);
  }
  std::optional<int> quota() const { return cgroup_core_quota(root_); }

 private:
  std::string root_ = fs::temp_directory_path() / "hvd-cores-XXXXXX";
};

TEST_CASE_METHOD(FakeRoot, "without cgroups, or without a limit in them, there is no quota") {
  CHECK_FALSE(quota());
  mount_v2("/job");
  for (const char* limit : {"max 100000", "", "200000", "200000 0", "garbage here"}) {
    write("/cg/job/cpu.max", limit);
    CHECK_FALSE(quota());
  }
}

TEST_CASE_METHOD(FakeRoot, "a quota is rounded down, but not below one core") {
  mount_v2("/");
  write("/cg/cpu.max", "290000 100000");
  CHECK(quota() == 2);
  write("/cg/cpu.max", "10000 100000");
  CHECK(quota() == 1);
}

TEST_CASE_METHOD(FakeRoot, "the tightest quota among a group and its ancestors counts") {
  mount_v2("/slice/job/step");
  write("/cg/slice/cpu.max", "300000 100000");
  write("/cg/slice/job/cpu.max", "max 100000");
  write("/cg/slice/job/step/cpu.max", "800000 100000");
  write("/cg/slice/neighbour/cpu.max", "100000 100000");
  CHECK(quota() == 3);
}

TEST_CASE_METHOD(FakeRoot, "under cgroup v1 the cpu controller counts, also inside a container") {
  // A container sees its own group at the mount point, under the host's name for it.
  const std::string mounted = GENERATE("/", "/docker/abc");
  const std::string folder = mounted == "/" ? "/cg/cpu/docker/abc/task" : "/cg/cpu/task";
  write("/proc/self/mountinfo",
        "31 22 0:27 / /cg/cpuset rw - cgroup cgroup rw,cpuset\n"
        "32 22 0:28 / /cg/unified rw - cgroup2 cgroup2 rw\n"
        "33 22 0:29 " +
            mounted + " /cg/cpu rw - cgroup cgroup rw,cpu,cpuacct");
  write("/proc/self/cgroup", "5:cpuset:/other\n4:cpu,cpuacct:/docker/abc/task\n0::/");
  write(folder + "/cpu.cfs_period_us", "50000");
  write(folder + "/cpu.cfs_quota_us", "-1");
  CHECK_FALSE(quota());
  write(folder + "/cpu.cfs_quota_us", "200000");
  CHECK(quota() == 4);
}

TEST_CASE("the usable cores follow the calling thread's affinity mask") {
  const int last = allowed_cpus().back();
  std::vector<int> allowed;
  int usable = 0;
  std::thread([&] {
    cpu_set_t mask{};
    CPU_SET(last, &mask);
    ::sched_setaffinity(0, sizeof(mask), &mask);
    allowed = allowed_cpus();
    usable = usable_cores();
  }).join();
  CHECK(allowed == std::vector{last});
  CHECK(usable == 1);
}

TEST_CASE("a thread that moves away from a CPU keeps its mask") {
  const std::vector<int> mask = allowed_cpus();
  move_away_from({mask.front(), -1});
  CHECK(allowed_cpus() == mask);
  move_away_from(mask);
  CHECK(allowed_cpus() == mask);
}

}  // namespace
}  // namespace hvd
