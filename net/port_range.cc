#include "net/port_range.h"

#include <fmt/core.h>

#include <cstdlib>
#include <limits>

#include "common/error.h"
#include "common/variables.h"

namespace hvd {

std::optional<PortRange> PortRange::parse(std::string_view text) {
  const std::size_t dash = text.find('-');
  if (dash == std::string_view::npos) return std::nullopt;
  const std::int64_t first = parse_integer(text.substr(0, dash)).value_or(0);
  const std::int64_t last = parse_integer(text.substr(dash + 1)).value_or(0);
  if (first < 1 || first > last || last > std::numeric_limits<std::uint16_t>::max()) {
    return std::nullopt;
  }
  return PortRange{static_cast<std::uint16_t>(first), static_cast<std::uint16_t>(last)};
}

std::optional<PortRange> PortRange::read(const Environment& environment) {
  const auto text = environment.text(variables::kPortRange);
  if (!text) return std::nullopt;
  if (const auto range = parse(*text)) return range;
  throw Error(ErrorKind::kInvalidArgument,
              fmt::format("{} must be {}, but is '{}'", variables::kPortRange, kFormat, *text));
}

void PortRange::adopt() const {
  // NOLINTNEXTLINE(concurrency-mt-unsafe)
  ::setenv(std::string(variables::kPortRange).c_str(), text().c_str(), 1);
}

std::string PortRange::text() const { return fmt::format("{}-{}", low, high); }

}  // namespace hvd
