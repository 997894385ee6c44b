// The range of TCP ports that a firewall leaves open, within which every listener stays.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "common/environment.h"

namespace hvd {

struct PortRange {
  // Continues the sentence "it must be ...".
  static constexpr std::string_view kFormat = "LOW-HIGH, with 1 <= LOW <= HIGH <= 65535";

  static std::optional<PortRange> parse(std::string_view text);
  // Reads HOROVOD_PORT_RANGE. Throws an Error of kind kInvalidArgument if that is malformed.
  static std::optional<PortRange> read(const Environment& environment);

  // Makes it this process's own range, which Endpoint::listen() follows. It sets the variable, so
  // call it while there is only one thread.
  void adopt() const;

  int size() const { return high - low + 1; }
  std::string text() const;

  std::uint16_t low = 0;
  std::uint16_t high = 0;
};

// The advice at the end of an error about a port that cannot be reached.
inline constexpr std::string_view kFirewallAdvice =
    "If a firewall leaves only some TCP ports open, name them with --port-range or "
    "HOROVOD_PORT_RANGE";

}  // namespace hvd
