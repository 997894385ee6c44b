// An agent's first words, which come before any frame, and its way to a launcher that cannot write
// to its standard input.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace hvd::launcher {

// A line of text, so that it can be found among whatever login scripts print. Its form never
// changes, so that any two versions can tell that they differ.
struct Hello {
  std::string version;
  std::string call_secret;  // Not empty if the agent goes on over a connection that it makes.
};

// What the two ends must agree on: the release, and its protocol.
std::string agent_version();

std::optional<Hello> parse_hello(std::string_view line);

// The launcher writes this to an agent that could call back, to show that it need not.
inline constexpr std::string_view kKnock = "\n";

// Says hello, and returns when standard input and output lead to the launcher. `arguments` are
// none, or where to call back: "ADDRESS,... PORT [SECRET_FILE]".
void contact_launcher(const std::vector<std::string>& arguments);

}  // namespace hvd::launcher
