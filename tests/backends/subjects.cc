#include "subjects.h"

#include <fmt/core.h>

#include "backends/gloo/gloo_backend.h"
#include "backends/shm/shm_backend.h"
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

}  // namespace

Subject gloo_subject(int size, std::size_t chunk_bytes) {
  return {fmt::format("Gloo, {} ranks", size), size, chunk_bytes, [chunk_bytes] {
            return [chunk_bytes](const Group& group) {
              return std::make_unique<GlooBackend>(group, concatenate, nullptr, chunk_bytes);
            };
          }};
}

std::vector<Subject> small_subjects(const std::vector<int>& sizes) {
  std::vector<Subject> subjects;
  for (const int size : sizes) {
    subjects.push_back(shared_memory(Segment::Shape::smallest(size)));
    subjects.push_back(gloo_subject(size, 8 * kCacheLine));
  }
  return subjects;
}

std::vector<Subject> real_subjects(const std::vector<int>& sizes) {
  std::vector<Subject> subjects;
  for (const int size : sizes) {
    subjects.push_back(shared_memory(Segment::Shape::for_ranks(size)));
    subjects.push_back(gloo_subject(size, GlooBackend::kChunkBytes));
  }
  return subjects;
}

std::string concatenate(std::string_view lower, std::string_view upper) {
  return std::string(lower).append(upper);
}

}  // namespace hvd::testing
