// The build runs `fill_in_options TEMPLATE DOCUMENT` to make the man page and the completion
// scripts. It copies TEMPLATE, and replaces the line that holds @OPTIONS@ with the option table, in
// the language that TEMPLATE's extension names.
#include <cstdio>
#include <exception>
#include <filesystem>
#include <fstream>
#include <stdexcept>
#include <string>

#include "launcher/cli/documents/entries.h"

namespace hvd::launcher {
namespace {

std::string entries_for(const std::filesystem::path& frame) {
  if (frame.extension() == ".man") return man_entries();
  if (frame.extension() == ".bash") return bash_entries();
  if (frame.extension() == ".zsh") return zsh_entries();
  if (frame.extension() == ".fish") return fish_entries();
  throw std::runtime_error("no language has the extension of " + frame.string());
}

void fill_in(const std::filesystem::path& frame, const std::filesystem::path& document) {
  std::ifstream input(frame);
  if (!input) throw std::runtime_error("cannot read " + frame.string());
  std::ofstream output(document);
  for (std::string line; std::getline(input, line);) {
    output << (line.ends_with("@OPTIONS@") ? entries_for(frame) : line + '\n');
  }
  if (!output.flush()) throw std::runtime_error("cannot write " + document.string());
}

}  // namespace
}  // namespace hvd::launcher

int main(int argc, char** argv) {
  try {
    if (argc != 3) throw std::runtime_error("give a frame, and the document to write");
    hvd::launcher::fill_in(argv[1], argv[2]);
    return 0;
  } catch (const std::exception& error) {
    static_cast<void>(std::fprintf(stderr, "fill_in_options: %s\n", error.what()));
    return 1;
  }
}
