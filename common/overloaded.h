// Makes one visitor of several lambdas, for std::visit.
#pragma once

namespace hvd {

template <typename... Cases>
struct Overloaded : Cases... {
  using Cases::operator()...;
};
template <typename... Cases>
Overloaded(Cases...) -> Overloaded<Cases...>;

}  // namespace hvd
