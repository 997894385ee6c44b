// The entry point of horovodrun when it runs as an agent.
#pragma once

#include <array>
#include <csignal>
#include <string>
#include <string_view>
#include <vector>

namespace hvd::launcher {

// An agent's first argument. The job itself is sent as frames, never as arguments.
inline constexpr std::string_view kAgentArgument = "--run-as-agent";
// It differs from the launcher's name, so that `pkill horovodrun` leaves the agents to clean up.
inline constexpr const char* kAgentName = "hvd-agent";

// Each of these reaches every rank once, whichever processes of the job a scheduler sends it to.
inline constexpr std::array kRelayedSignals{SIGINT, SIGTERM, SIGUSR1, SIGUSR2};
// The real-time signal by which the keeper tells the agent that it received kRelayedSignals[index].
inline int keeper_signal(std::size_t index) { return SIGRTMIN + static_cast<int>(index); }

// Takes the arguments after kAgentArgument, and returns the exit status.
int agent_main(const std::vector<std::string>& arguments);

}  // namespace hvd::launcher
