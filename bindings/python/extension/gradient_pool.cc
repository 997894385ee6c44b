#include "gradient_pool.h"

#include <hvd.h>
#include <pthread.h>

#include <algorithm>
#include <utility>

namespace hvd::python {

// Never destroyed, since tensors may be freed while the process exits.
GradientPool& GradientPool::instance() {
  static auto* pool = new GradientPool;
  return *pool;
}

// A forked child would get copies of the spare blocks, so they are freed first. The library must
// have registered its own handlers by now, since the later ones run first.
GradientPool::GradientPool() {
  hvd_is_initialized();
  const auto before = [] {
    instance().mutex_.lock();
    instance().free_spares_above(0);
  };
  const auto in_parent = [] { instance().mutex_.unlock(); };
  const auto in_child = [] {
    instance().sizes_.clear();
    instance().limit_ = 0;
    instance().mutex_.unlock();
  };
  ::pthread_atfork(before, in_parent, in_child);
}

void GradientPool::reset(std::set<std::size_t> sizes, std::size_t limit) {
  const std::scoped_lock lock(mutex_);
  sizes_ = std::move(sizes);
  limit_ = limit;
  free_spares_above(0);
  for (auto& [memory, block] : in_use_) block.is_reusable = false;
  held_bytes_ = 0;
}

void* GradientPool::take(std::size_t bytes) noexcept {
  const std::scoped_lock lock(mutex_);
  if (!sizes_.contains(bytes)) return nullptr;
  Block block{nullptr, bytes};
  // The newest block is the likeliest to be in a cache.
  const auto fits = [&](const Block& spare) { return spare.bytes == bytes; };
  if (const auto spare = std::find_if(spares_.rbegin(), spares_.rend(), fits);
      spare != spares_.rend()) {
    block = *spare;
    spares_.erase(std::next(spare).base());
  } else {
    if (bytes <= limit_) free_spares_above(limit_ - bytes);
    if (held_bytes_ + bytes > limit_ || hvd_allocate_shared(bytes, &block.memory) != HVD_OK) {
      return nullptr;
    }
    held_bytes_ += bytes;
  }
  in_use_.emplace(block.memory, block);
  return block.memory;
}

bool GradientPool::give_back(void* memory) noexcept {
  const std::scoped_lock lock(mutex_);
  const auto entry = in_use_.extract(memory);
  if (!entry) return false;
  if (entry.mapped().is_reusable && held_bytes_ <= limit_) {
    spares_.push_back(entry.mapped());
  } else {
    free(entry.mapped());
  }
  return true;
}

bool GradientPool::owns(void* memory) {
  const std::scoped_lock lock(mutex_);
  return in_use_.contains(memory);
}

void GradientPool::free(const Block& block) {
  hvd_free_shared(block.memory);
  if (block.is_reusable) held_bytes_ -= block.bytes;
}

void GradientPool::free_spares_above(std::size_t limit) {
  for (; held_bytes_ > limit && !spares_.empty(); spares_.pop_front()) free(spares_.front());
}

}  // namespace hvd::python
