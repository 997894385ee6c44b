// The entry point of horovodrun when it runs as an agent.
#pragma once

#include <string_view>

namespace hvd::launcher {

// The only argument of an agent. All else comes as frames on its standard input.
inline constexpr std::string_view kAgentArgument = "--run-as-agent";
// Unlike the launcher's, so that killing horovodrun by name leaves the agents to clean up.
inline constexpr const char* kAgentName = "hvd-agent";

// Returns the exit status.
int agent_main();

}  // namespace hvd::launcher
