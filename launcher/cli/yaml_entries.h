// Parses a YAML file of sections and keys into a flat list.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace hvd::launcher {

struct YamlEntry {
  enum class Kind : std::uint8_t { kEmpty, kScalar, kList, kMapping };

  std::string path;  // "key" or "section.key". What lies deeper is left out.
  Kind kind = Kind::kEmpty;
  std::string text;  // A list's items are joined by commas.
  int line = 0;
};

// A section precedes its keys. Aliases and merge keys are resolved, and the last of duplicate keys
// wins. Errors start with `file` and the line number.
std::vector<YamlEntry> parse_yaml_entries(const std::string& text, const std::string& file);

}  // namespace hvd::launcher
