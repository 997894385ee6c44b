#include "launcher/cli/own_address.h"

#include <fmt/format.h>

#include <algorithm>

#include "common/error.h"
#include "common/variables.h"
#include "launcher/job/locality.h"
#include "launcher/plan/layout.h"
#include "rendezvous/network/interfaces.h"

namespace hvd::launcher {
namespace {

bool is_local(const HostLayout& host) {
  try {
    return is_this_machine(host.name);
  } catch (const Error&) {
    return false;  // Only the remote shell knows the name.
  }
}

}  // namespace

std::string own_addresses(const Options& options) {
  if (std::ranges::all_of(place_ranks(options.hosts, options.process_count), is_local)) {
    return "127.0.0.1";
  }
  const auto preferred = Environment(options.exported).text(variables::kInterfaces);
  return fmt::format("{}", fmt::join(list_addresses(split_list(preferred.value_or(""))), ","));
}

}  // namespace hvd::launcher
