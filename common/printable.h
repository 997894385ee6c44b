// Makes a user's text safe to show in a report.
#pragma once

#include <string>
#include <string_view>

namespace hvd {

// Writes each control character as \xNN, so that it cannot forge a line or redraw a terminal.
std::string printable(std::string_view text);

}  // namespace hvd
