// Compiles Asio's non-template code once, instead of in every file that uses it.
#include <asio/impl/src.hpp>
#include <utility>  // Asio 1.22 uses std::exchange without including this.
