// Checks our function tables and kernels against NVIDIA's own libraries and assembler. No test here
// needs a GPU. real_headers.cc compares the types.
#include <dlfcn.h>

#include <catch2/catch.hpp>
#include <cstdio>
#include <string>

#include "backends/gpu/nccl_api.h"

namespace hvd {
namespace {

void* open_library(const std::string& path) {
  void* library = dlopen(path.c_str(), RTLD_LAZY | RTLD_LOCAL);
  INFO("cannot load " << path << "; scripts/setup installs NVIDIA's files");
  REQUIRE(library != nullptr);
  return library;
}

TEST_CASE("the real NCCL has every function of the table", "[real]") {
  void* library = open_library(NVIDIA_FOLDER "/nccl/lib/libnccl.so.2");
#define HVD_RESOLVE_NCCL(member, symbol, ...) CHECK(dlsym(library, #symbol) != nullptr);
  HVD_NCCL_FUNCTIONS(HVD_RESOLVE_NCCL)

  const auto get_version = reinterpret_cast<int (*)(int*)>(dlsym(library, "ncclGetVersion"));
  int version = 0;
  REQUIRE(get_version(&version) == 0);
  CHECK(version >= nccl::kVersionWithLastError);
  const auto get_last_error =
      reinterpret_cast<decltype(nccl::Api::get_last_error)>(dlsym(library, "ncclGetLastError"));
  CHECK(get_last_error(nullptr) == std::string());
}

#ifdef CUDA_STUB_PATH
TEST_CASE("the driver's link stub has every function, and says that it is a stub", "[real]") {
  void* library = open_library(CUDA_STUB_PATH);
#define HVD_RESOLVE_CUDA(member, symbol, ...) CHECK(dlsym(library, #symbol) != nullptr);
  HVD_CUDA_FUNCTIONS(HVD_RESOLVE_CUDA)
  const auto init = reinterpret_cast<decltype(cuda::Api::init)>(dlsym(library, "cuInit"));
  CHECK(init(0) == cuda::kStubLibrary);
}
#endif

TEST_CASE("NVIDIA's assembler takes the kernels, and they need no local memory", "[real]") {
  const std::string gpu = GENERATE("sm_70", "sm_80");
  const std::string command = "'" NVIDIA_FOLDER "/cuda_nvcc/bin/ptxas' --verbose --gpu-name " +
                              gpu + " --output-file /dev/null '" KERNELS_PTX_PATH "' 2>&1";
  FILE* pipe = popen(command.c_str(), "r");  // NOLINT(bugprone-command-processor)
  REQUIRE(pipe != nullptr);
  std::string output;
  for (int next = 0; (next = std::fgetc(pipe)) != EOF;) output += static_cast<char>(next);
  INFO(output);
  REQUIRE(pclose(pipe) == 0);
  for (const std::string kernel : {"hvd_pack", "hvd_adasum"}) {
    CHECK(output.find(kernel + "\n    0 bytes stack frame, 0 bytes spill") != std::string::npos);
  }
}

}  // namespace
}  // namespace hvd
