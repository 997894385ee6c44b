// The entry point of horovodrun when it runs libpmix's server for an agent.
//
// The server has a process of its own, since it starts threads and a site's libpmix may crash. On
// stdin it reads an order::Start with the world and the host, and then order::MpiRelease. It
// answers with a report::Ready, whose address is its port, and then sends the MPI reports. It exits
// at EOF.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace hvd::launcher {

inline constexpr std::string_view kPmixArgument = "--run-as-pmix-server";
inline constexpr const char* kPmixProcessName = "hvd-pmix";

// The arguments are the library and a directory for its files. Returns the exit status.
int pmix_main(const std::vector<std::string>& arguments);

}  // namespace hvd::launcher
