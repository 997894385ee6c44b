// Finds, by trying them, the address at which each host of a job is best reached by the others.
//
// Each host offers its addresses, and a logarithmic number of other hosts dial them all. The
// listener's secret is its own, so an address that leads elsewhere, as docker0's does, fails.
#pragma once

#include <chrono>
#include <functional>
#include <string>
#include <vector>

#include "common/log.h"
#include "rendezvous/network/interfaces.h"
#include "rendezvous/session.h"

namespace hvd {

struct AddressSearch {
  int rank = 0;
  std::vector<std::string> interface_names;  // The only ones allowed, unless empty.
  std::chrono::seconds silence_limit{30};
  std::function<void()> check;
  Log log;
};

// Every rank of the session calls it, once. The first rank of each host does that host's work. If
// a host cannot be reached, every rank throws an Error that says what was tried.
Interface choose_address(Session& session, const AddressSearch& search);

}  // namespace hvd
