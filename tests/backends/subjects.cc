#include "subjects.h"

#include <fmt/core.h>

#include <algorithm>
#include <map>
#include <numeric>

#include "backends/composed/composed_backend.h"
#include "backends/shm/shm_backend.h"
#include "backends/tcp/tcp_backend.h"
#include "common/cores.h"

namespace hvd::testing {
namespace {

// The ranks share one mapping, since ThreadSanitizer cannot tell that two are the same memory.
Subject shared_memory(Segment::Shape shape) {
  return {fmt::format("shared memory, {} ranks", shape.ranks), shape.ranks, shape.slot_capacity,
          [shape] {
            return [segment = std::make_shared<Segment>(shape)](const Group& group) {
              return std::make_unique<ShmBackend>(segment, group.rank, usable_cores());
            };
          }};
}

Subject composed(const std::string& hosts, Segment::Shape (*shape_for)(int),
                 std::size_t chunk_bytes) {
  const auto prepare = [=] {
    std::map<char, std::shared_ptr<Segment>> segments;
    for (const char host : hosts) {
      const auto ranks = static_cast<int>(std::ranges::count(hosts, host));
      if (!segments[host]) segments[host] = std::make_shared<Segment>(shape_for(ranks));
    }
    return [=](const Group& group) {
      auto within_host = std::make_unique<ShmBackend>(segments.at(hosts[group.rank]),
                                                      Topology(group).local_rank(), usable_cores());
      return std::make_unique<ComposedBackend>(group, std::move(within_host), concatenate, nullptr,
                                               chunk_bytes);
    };
  };
  return {"composed, on the hosts " + hosts, static_cast<int>(hosts.size()), chunk_bytes, prepare,
          hosts};
}

// Covers equal and unequal hosts, one rail and several, and round-robin placement of ranks.
std::vector<std::string> layouts_for(int size) {
  const std::map<int, std::vector<std::string>> layouts{{2, {"ab"}},           {3, {"aab"}},
                                                        {4, {"aabb", "abab"}}, {5, {"abcda"}},
                                                        {6, {"aaabbb"}},       {7, {"abcabcb"}}};
  return layouts.contains(size) ? layouts.at(size) : std::vector<std::string>();
}

}  // namespace

std::vector<int> Subject::ranks_by_host() const {
  std::vector<int> ranks(size);
  std::iota(ranks.begin(), ranks.end(), 0);
  if (!hosts.empty()) std::ranges::stable_sort(ranks, {}, [this](int rank) { return hosts[rank]; });
  return ranks;
}

Subject tcp_subject(int size, std::size_t chunk_bytes) {
  return {fmt::format("TCP, {} ranks", size), size, chunk_bytes, [chunk_bytes] {
            return [chunk_bytes](const Group& group) {
              return std::make_unique<TcpBackend>(group, concatenate, nullptr, chunk_bytes);
            };
          }};
}

std::vector<Subject> small_subjects(const std::vector<int>& sizes) {
  std::vector<Subject> subjects;
  for (const int size : sizes) {
    subjects.push_back(shared_memory(Segment::Shape::smallest(size)));
    subjects.push_back(tcp_subject(size, 8 * kCacheLine));
    for (const std::string& hosts : layouts_for(size)) {
      subjects.push_back(composed(hosts, Segment::Shape::smallest, 4 * kCacheLine));
    }
  }
  return subjects;
}

std::vector<Subject> real_subjects(const std::vector<int>& sizes) {
  std::vector<Subject> subjects;
  for (const int size : sizes) {
    subjects.push_back(shared_memory(Segment::Shape::for_ranks(size)));
    subjects.push_back(tcp_subject(size, TcpBackend::kChunkBytes));
    for (const std::string& hosts : layouts_for(size)) {
      subjects.push_back(composed(hosts, Segment::Shape::for_ranks, TcpBackend::kChunkBytes));
    }
  }
  return subjects;
}

std::string concatenate(std::string_view lower, std::string_view upper) {
  return std::string(lower).append(upper);
}

}  // namespace hvd::testing
