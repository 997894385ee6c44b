// Handles the spellings that Horovod accepts and CLI11 does not: long names after one dash,
// abbreviations, and a command that starts at the first positional word.
#pragma once

#include <span>
#include <string>
#include <vector>

namespace hvd::launcher {

struct SplitArguments {
  std::vector<std::string> options;  // Full names, each followed by its value if it takes one.
  std::vector<std::string> command;  // As typed.
};

SplitArguments split_arguments(std::span<const std::string> arguments);

}  // namespace hvd::launcher
