#include "launcher/cli/config_file.h"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>
#include <set>
#include <utility>

#include "launcher/cli/yaml_entries.h"

namespace hvd::launcher {
namespace {

using Kind = YamlEntry::Kind;

constexpr std::size_t kMaxBytes = std::size_t{256} << 10;
constexpr std::size_t kMaxWarnings = 20;

std::string_view section_of(std::string_view path) { return path.substr(0, path.find('.')); }
std::string_view key_of(std::string_view path) { return path.substr(path.find('.') + 1); }

// All sections, and all keys as "section.key".
std::set<std::string_view> known_paths() {
  std::set<std::string_view> paths;
  for (const OptionSpec* option : all_options()) {
    const std::string_view path = option->config.path;
    if (!path.empty()) paths.insert({path, section_of(path)});
  }
  return paths;
}

std::size_t edit_distance(std::string_view from, std::string_view to) {
  std::vector<std::size_t> row(to.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : from) {
    std::size_t diagonal = row[0]++;
    for (std::size_t column = 1; column < row.size(); ++column) {
      const std::size_t replace = diagonal + (letter == to[column - 1] ? 0 : 1);
      diagonal =
          std::exchange(row[column], std::min({replace, row[column] + 1, row[column - 1] + 1}));
    }
  }
  return row.back();
}

// The key weighs more than its section, so that one in the wrong section is recognised.
std::string_view nearest_path(std::string_view unknown) {
  constexpr std::size_t kLongestCompared = 100;
  const std::string typed = to_lower(unknown.substr(0, kLongestCompared));
  return std::ranges::min(known_paths(), {}, [&](std::string_view known) {
    return std::pair(edit_distance(key_of(typed), key_of(known)), edit_distance(typed, known));
  });
}

std::string switch_word(std::string_view text) {
  std::string word = to_lower(trim_blanks(text));
  if (word == "yes" || word == "on" || word == "1") return "true";
  if (word == "no" || word == "off" || word == "0") return "false";
  return word;
}

// YAML allows +1_000, and a program that writes it may turn 64 into 64.0.
std::string plain_number(std::string text, const ValueSpec& spec) {
  const bool is_integer = std::holds_alternative<IntegerValue>(spec);
  if (!is_integer && !std::holds_alternative<RealValue>(spec)) return text;
  std::erase(text, '_');
  if (text.starts_with('+')) text.erase(0, 1);
  const std::size_t last = text.find_last_not_of('0');
  // Do not accept 1.000, which means a thousand in much of the world.
  if (is_integer && last != std::string::npos && text[last] == '.' && text.size() - last <= 3) {
    text.resize(last);
  }
  return text;
}

Setting setting_for(const YamlEntry& entry, const std::string& origin) {
  std::vector<std::string_view> words;
  for (const OptionSpec* option : all_options()) {
    if (option->config.path != entry.path || !option->replaced_by.empty()) continue;
    const bool takes_list = std::holds_alternative<CoreListValue>(option->value);
    if (entry.kind != Kind::kScalar && !(entry.kind == Kind::kList && takes_list)) {
      throw input_error(fmt::format("{} must be a single value", origin));
    }
    if (option->takes_value()) return {option, plain_number(entry.text, option->value), origin};
    if (option->config.word.empty()) continue;
    if (option->config.word == switch_word(entry.text)) return {option, "", origin};
    words.push_back(option->config.word);
  }
  throw input_error(
      fmt::format("{} must be {}, not {}", origin, fmt::join(words, " or "), excerpt(entry.text)));
}

// In Horovod's files, this section turns the check on unless it says otherwise.
void imply_stall_check(std::vector<YamlEntry>& entries) {
  const std::string enabled = "stall_check.enabled";
  const auto section = std::ranges::find(entries, "stall_check", &YamlEntry::path);
  if (section == entries.end() || section->kind != Kind::kMapping) return;
  if (std::ranges::find(entries, enabled, &YamlEntry::path) != entries.end()) return;
  entries.push_back({enabled, Kind::kScalar, "true", section->line});
}

}  // namespace

ConfigFile read_config_file(const std::string& path, const FileReader& read) {
  std::vector<YamlEntry> entries =
      parse_yaml_entries(plain_text(read(path, kMaxBytes), path), path);
  imply_stall_check(entries);
  const std::set<std::string_view> known = known_paths();
  ConfigFile file;
  std::string unknown_section;
  for (const YamlEntry& entry : entries) {
    const std::string place = fmt::format("{}:{}", path, entry.line);
    if (!known.contains(entry.path)) {
      if (entry.path.starts_with(unknown_section + '.') || file.warnings.size() == kMaxWarnings) {
        continue;
      }
      unknown_section = entry.path;  // Its keys need no warnings of their own.
      file.warnings.push_back(fmt::format("{}: ignoring the unknown key {}; the nearest one is {}",
                                          place, excerpt(entry.path), nearest_path(entry.path)));
      continue;
    }
    if (entry.kind == Kind::kEmpty) continue;
    const bool is_key = std::ranges::any_of(
        all_options(), [&](const OptionSpec* option) { return option->config.path == entry.path; });
    if (is_key) {
      file.settings.push_back(setting_for(entry, fmt::format("{}: {}", place, entry.path)));
    } else if (entry.kind != Kind::kMapping) {
      throw input_error(
          fmt::format("{}: {} must hold indented 'key: value' lines", place, entry.path));
    }
  }
  return file;
}

}  // namespace hvd::launcher
