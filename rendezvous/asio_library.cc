// Compiles Asio's non-template code once, instead of in every file that uses it.
#include <utility>  // Asio 1.22 uses std::exchange without including this.

#include <asio/impl/src.hpp>
