// Dials several addresses at once, so that one which swallows packets delays no other.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "rendezvous/dial.h"

namespace hvd {

struct DialOutcome {
  Descriptor socket;   // Open if the other end proved the secret.
  std::string reason;  // Otherwise, why not.
  bool was_cut_short = false;
};

// How much longer to wait for the rest, once the endpoint with this index has answered.
using Linger = std::function<Clock::duration(std::size_t answered)>;

// One outcome for each endpoint. It throws only what the patience's check does.
std::vector<DialOutcome> dial_all(const std::vector<Endpoint>& endpoints, const Secret& secret,
                                  const Patience& patience, const Linger& linger);

struct Reached {
  Descriptor socket;
  std::string address;  // Numeric.
};

// Connects to whichever address of `hosts` answers first; of several, the earliest in the list.
// Otherwise throws an Error of kind kTransport that reads "<address> (<reason>), ...".
Reached dial_first(const std::vector<std::string>& hosts, std::uint16_t port, const Secret& secret,
                   const Patience& patience);

}  // namespace hvd
