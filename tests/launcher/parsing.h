// Parses a command line among made-up variables and files.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "launcher/cli/command_line.h"

namespace hvd::launcher {

using Files = std::map<std::string, std::string>;
using Hosts = std::vector<Host>;
using Variables = Environment::Variables;
using Words = std::vector<std::string>;

inline Options parse(const std::string& line, const Variables& variables = {},
                     const Files& files = {}) {
  const std::vector<std::string_view> words = split_words(line);
  const auto read = [&](const std::string& path, std::size_t /*max_bytes*/) {
    if (!files.contains(path)) throw input_error("cannot read " + path);
    return files.at(path);
  };
  // A command prints the file that is named by its words.
  const auto run = [&](const Words& command) { return read(quote_words(command), 0); };
  return parse_command_line(Words(words.begin(), words.end()), Environment(variables), read, run);
}

}  // namespace hvd::launcher
