// Formats the option table for the man page, and for the completion scripts of three shells.
#pragma once

#include <string>

namespace hvd::launcher {

std::string man_entries();
std::string bash_entries();
std::string zsh_entries();
std::string fish_entries();

}  // namespace hvd::launcher
