// One rank of a benchmark that times a library's collectives and checks their results.
//
// Usage: <program> <samples> <kind>:<bytes>:<calls per sample>...
#include <algorithm>
#include <bit>
#include <chrono>
#include <cmath>
#include <fstream>
#include <iostream>
#include <map>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

#include "contender.h"

namespace benchmark {
namespace {

constexpr int kWarmUpSamples = 2;

struct Case {
  std::string name;
  Collective collective;
  bool is_in_place;
  std::size_t length;  // Of the larger of input and output.
  int calls;
};

Case parse(const std::string& name) {
  const std::map<std::string, Collective> kinds{
      {"allreduce", Collective::kAllreduce}, {"allreduce-to", Collective::kAllreduce},
      {"allgather", Collective::kAllgather}, {"broadcast", Collective::kBroadcast},
      {"alltoall", Collective::kAlltoall},   {"reducescatter", Collective::kReducescatter}};
  std::istringstream fields(name);
  std::string kind;
  std::size_t bytes = 0;
  char colon = 0;
  int calls = 0;
  std::getline(fields, kind, ':') >> bytes >> colon >> calls;
  if (!fields || !kinds.contains(kind)) throw std::runtime_error(name + " is no case");
  return {name, kinds.at(kind), kind == "allreduce" || kind == "broadcast", bytes / sizeof(float),
          calls};
}

// The values repeat with a prime period, so that the check detects a misplaced block.
float value_of(int rank, std::size_t index) {
  return static_cast<float>((rank + 1) * (index % 97 + 1));
}

// The expected values are exact when the number of ranks is a power of two.
float expected(const Case& timed, Place place, std::size_t index) {
  const std::size_t share = timed.length >> std::countr_zero(static_cast<unsigned>(place.size));
  const int sum_of_factors = place.size * (place.size + 1) / 2;
  switch (timed.collective) {
    case Collective::kAllreduce:
      break;
    case Collective::kAllgather:
      return value_of(static_cast<int>(index / share), index % share);
    case Collective::kBroadcast:
      return value_of(0, index);
    case Collective::kAlltoall:
      return value_of(static_cast<int>(index / share), place.rank * share + index % share);
    case Collective::kReducescatter:
      return value_of(sum_of_factors - 1, place.rank * share + index);
  }
  return value_of(sum_of_factors - 1, index);
}

// An in-place allreduce sums the results of the previous one, so one check covers all calls.
float growth_of(const Case& timed, Place place) {
  const bool compounds = timed.is_in_place && timed.collective == Collective::kAllreduce;
  return compounds ? std::ldexp(1.0F, std::ilogb(place.size) * (timed.calls - 1)) : 1;
}

float slowest(float seconds, Place place) {
  std::vector<float> of_all(place.size);
  of_all[place.rank] = seconds;
  run(Collective::kAllreduce, of_all, of_all);
  return std::ranges::max(of_all);
}

float take_sample(const Case& timed, Place place, std::span<float> input, std::span<float> output) {
  for (std::size_t index = 0; index < input.size(); ++index) {
    input[index] = value_of(place.rank, index);
  }
  if (!timed.is_in_place) std::ranges::fill(output, 0);
  // The first call synchronizes the ranks, and the second starts with all of them awake.
  slowest(0, place);
  slowest(0, place);
  const auto start = std::chrono::steady_clock::now();
  for (int call = 0; call < timed.calls; ++call) run(timed.collective, input, output);
  const std::chrono::duration<float> taken = std::chrono::steady_clock::now() - start;
  // Collect the time before the check, which would take cores from ranks still being timed.
  const float seconds = slowest(taken.count(), place);
  const float growth = growth_of(timed, place);
  for (std::size_t index = 0; index < output.size(); ++index) {
    if (output[index] != growth * expected(timed, place, index) || std::isinf(output[index])) {
      throw std::runtime_error("wrong result for " + timed.name);
    }
  }
  return seconds / static_cast<float>(timed.calls);
}

void report(const std::string& name, const std::vector<float>& values) {
  std::ostringstream line;
  line << "result " << name;
  for (const float value : values) line << ' ' << value;
  std::cout << line.str() << '\n' << std::flush;
}

float peak_bytes() {
  std::ifstream status("/proc/self/status");
  std::string word;
  while (status >> word && word != "VmHWM:") {
  }
  float kibibytes = 0;
  status >> kibibytes;
  return kibibytes * 1024;
}

void time_all(int samples, const std::vector<Case>& cases) {
  const std::size_t longest = std::ranges::max(cases, {}, &Case::length).length;
  std::vector<float> first(longest);
  std::vector<float> second(longest);
  const float bytes_without_library = peak_bytes();
  const Place place = join_job();
  for (const Case& timed : cases) {
    const auto length_if = [&](Collective shared_out) {
      return timed.collective == shared_out ? timed.length / place.size : timed.length;
    };
    const std::span input(first.data(), length_if(Collective::kAllgather));
    const std::span output((timed.is_in_place ? first : second).data(),
                           length_if(Collective::kReducescatter));
    std::vector<float> seconds;
    for (int sample = -kWarmUpSamples; sample < samples; ++sample) {
      const float taken = take_sample(timed, place, input, output);
      if (sample >= 0) seconds.push_back(taken);
    }
    if (place.rank == 0) report(timed.name, seconds);
  }
  const float added = slowest(peak_bytes() - bytes_without_library, place);
  if (place.rank == 0) report("memory", {added});
  leave_job();
}

}  // namespace
}  // namespace benchmark

int main(int argc, char** argv) {
  try {
    const std::vector<std::string> arguments(argv + 1, argv + argc);
    if (arguments.size() < 2) throw std::runtime_error("give a number of samples, and cases");
    std::vector<benchmark::Case> cases;
    for (const std::string& name : std::span(arguments).subspan(1)) {
      cases.push_back(benchmark::parse(name));
    }
    benchmark::time_all(std::stoi(arguments.front()), cases);
    return 0;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
