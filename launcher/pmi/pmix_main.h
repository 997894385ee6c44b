// The entry point of horovodrun when it runs libpmix's server for an agent.
//
// That has a process of its own, since it starts threads, and a site's copy may be of any quality.
// On its standard input it takes an order::Start, for the world and the host, and then
// order::MpiRelease. It answers with a report::Ready, whose address is its port, and then reports
// on MPI. The end of its input ends it.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace hvd::launcher {

inline constexpr std::string_view kPmixArgument = "--run-as-pmix-server";
inline constexpr const char* kPmixProcessName = "hvd-pmix";

// Takes the library and a directory for its files, and returns the exit status.
int pmix_main(const std::vector<std::string>& arguments);

}  // namespace hvd::launcher
