// Debian's Gloo lacks this header, though its tcp/pair.h includes it. We never use these types, but
// a class that derives from the pair must know their size. A test compares that with the library.
#pragma once

#include <memory>

namespace gloo {

template <typename T>
class NonOwningPtr;

template <typename T>
class WeakNonOwningPtr {
  std::weak_ptr<T> same_size_;
};

}  // namespace gloo
