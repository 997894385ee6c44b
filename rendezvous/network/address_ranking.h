// Ranks a host's addresses by what other hosts found when they dialled them.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "rendezvous/network/interfaces.h"

namespace hvd {

// The result of one host dialling one address.
struct Finding {
  bool has_answered = false;
  bool has_failed = false;  // Neither is set if the host did not wait for the outcome.
  std::string reason;
  std::uint64_t probe_microseconds = 0;  // 0 if it was not measured.
};
using Findings = std::vector<Finding>;  // One for each address.

enum class Family : std::uint8_t { kAny, kIpv4, kIpv6 };

// The index of the best address in `offered`, which is sorted by reported speed. Nothing if every
// address of the family has failed for some host.
std::optional<std::size_t> best_address(const std::vector<Interface>& offered,
                                        const std::vector<Findings>& by_prober, Family family);

}  // namespace hvd
