// The option table in the languages of man and of three shells' completion.
#pragma once

#include <string>

namespace hvd::launcher {

std::string man_entries();
std::string bash_entries();
std::string zsh_entries();
std::string fish_entries();

}  // namespace hvd::launcher
