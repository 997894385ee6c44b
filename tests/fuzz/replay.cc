// Runs a fuzz target without libFuzzer, on each file of a folder and on every prefix of each file.
#include <cstdio>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <vector>

#include "target.h"

int main(int count, char** arguments) {
  using hvd::fuzz::require;
  require(count == 2, "the one argument is a folder of seeds");
  require(!std::filesystem::is_empty(arguments[1]), "there are seeds");
  for (const std::filesystem::path& seed : std::filesystem::directory_iterator(arguments[1])) {
    std::fprintf(stderr, "%s\n", seed.c_str());
    std::ifstream file(seed, std::ios::binary);
    require(file.is_open(), "the seed can be read");
    // Each input has memory of exactly its size, so that AddressSanitizer sees a read beyond it.
    const std::vector<char> bytes(std::istreambuf_iterator<char>(file), {});
    for (auto end = bytes.end(); end != bytes.begin(); --end) {
      const std::vector<char> beginning(bytes.begin(), end);
      hvd::fuzz::try_input({beginning.data(), beginning.size()});
    }
  }
  hvd::fuzz::try_input("");
}
