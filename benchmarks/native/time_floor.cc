// Times the floor under an allreduce: one core adds one float32 buffer to another.
//
// Usage: time_floor <samples> <bytes>...
#include <algorithm>
#include <chrono>
#include <cstddef>
#include <iostream>
#include <memory>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

namespace benchmark {
namespace {

using Clock = std::chrono::steady_clock;

constexpr std::size_t kCacheLine = 64;
constexpr std::size_t kBytesPerSample = std::size_t{32} << 20;
constexpr int kWarmUpSamples = 2;
// With values up to kPeriod, the sum of kMostCalls of them is exact in float32.
constexpr std::size_t kPeriod = 97;
constexpr std::size_t kMostCalls = 100'000;

// The compiler vectorizes this for the machine that builds it. Inlined, it could merge the calls.
[[gnu::noinline]] void add(float* __restrict sums, const float* __restrict terms,
                           std::size_t length) {
  for (std::size_t index = 0; index < length; ++index) sums[index] += terms[index];
}

// Returns `length` elements of `storage` that start at a cache line, so that no load crosses one.
std::span<float> allocate_aligned(std::vector<float>& storage, std::size_t length) {
  storage.resize(length + kCacheLine / sizeof(float));
  void* start = storage.data();
  std::size_t room = storage.size() * sizeof(float);
  return {static_cast<float*>(std::align(kCacheLine, length * sizeof(float), start, room)), length};
}

// Returns the seconds of one call. As for the contenders, the input has just been written.
double take_sample(std::span<float> sums, std::span<const float> terms) {
  const auto calls = std::clamp<std::size_t>(kBytesPerSample / sums.size_bytes(), 1, kMostCalls);
  std::ranges::copy(terms, sums.begin());
  const auto start = Clock::now();
  for (std::size_t call = 0; call < calls; ++call) add(sums.data(), terms.data(), sums.size());
  const std::chrono::duration<double> taken = Clock::now() - start;
  const auto expected = [&](float term) { return term * static_cast<float>(calls + 1); };
  if (!std::ranges::equal(sums, terms, {}, {}, expected)) {
    throw std::runtime_error("wrong sum of " + std::to_string(sums.size_bytes()) + " bytes");
  }
  return taken.count() / static_cast<double>(calls);
}

void time_size(int samples, const std::string& bytes) {
  const long long length = std::stoll(bytes) / static_cast<long long>(sizeof(float));
  if (length < 1) throw std::runtime_error(bytes + " bytes hold no float32");
  std::vector<float> first;
  std::vector<float> second;
  const std::span sums = allocate_aligned(first, length);
  const std::span terms = allocate_aligned(second, length);
  for (std::size_t index = 0; index < terms.size(); ++index) {
    terms[index] = static_cast<float>(index % kPeriod + 1);
  }
  for (int sample = 0; sample < kWarmUpSamples; ++sample) take_sample(sums, terms);
  std::cout << "result " << bytes;
  for (int sample = 0; sample < samples; ++sample) std::cout << ' ' << take_sample(sums, terms);
  std::cout << '\n';
}

}  // namespace
}  // namespace benchmark

int main(int argc, char** argv) {
  try {
    const std::vector<std::string> arguments(argv + 1, argv + argc);
    if (arguments.size() < 2) throw std::runtime_error("give a number of samples, and sizes");
    for (const std::string& bytes : std::span(arguments).subspan(1)) {
      benchmark::time_size(std::stoi(arguments.front()), bytes);
    }
    return 0;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
