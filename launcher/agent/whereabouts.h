// What the address of an agent's report::Ready holds, and the port that the first host offers in
// it.
#pragma once

#include <cstdint>
#include <string>

#include "common/descriptor.h"

namespace hvd::launcher {

struct Whereabouts {
  std::string server_address;  // The launcher's, as it works from the agent's host.
  std::string own_address;     // The agent's end of that way.
  std::uint16_t spare_port = 0;

  std::string write() const;
  static Whereabouts read(const std::string& text);
};

// A socket that is bound and never listens. The kernel gives its port to nobody by chance, yet a
// server that asks for it with SO_REUSEADDR, as PyTorch's store does, gets it.
Descriptor reserve_port();

}  // namespace hvd::launcher
