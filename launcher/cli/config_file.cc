#include "launcher/cli/config_file.h"

#include <fmt/format.h>
#include <yaml-cpp/eventhandler.h>
#include <yaml-cpp/yaml.h>

#include <algorithm>
#include <cstdint>
#include <map>
#include <numeric>
#include <set>
#include <sstream>
#include <utility>

namespace hvd::launcher {
namespace {

// ---- Parses a YAML file of sections and keys into a flat list.

struct YamlEntry {
  enum class Kind : std::uint8_t { kEmpty, kScalar, kList, kMapping };

  std::string path;  // "key" or "section.key". What lies deeper is left out.
  Kind kind = Kind::kEmpty;
  std::string text;  // A list's items are joined by commas.
  int line = 0;
};

constexpr int kMaxNesting = 32;
constexpr int kMaxAliases = 1000;
// A few aliases, or one long prefix for tags, can expand to billions of values or bytes.
constexpr int kMaxValues = 10000;
constexpr int kMaxKibibytes = 1024;

[[noreturn]] void refuse(const YAML::Mark& mark, int limit, std::string_view things) {
  throw YAML::ParserException(mark, fmt::format("over the limit of {} {}", limit, things));
}

class SizeLimit {
 public:
  void add(const YAML::Mark& mark, int values, std::size_t bytes) {
    values_ += values;
    bytes_ += bytes;
    if (values_ > kMaxValues) refuse(mark, kMaxValues, "values, with aliases expanded");
    if (bytes_ / 1024 >= kMaxKibibytes) refuse(mark, kMaxKibibytes, "KiB, with aliases expanded");
  }

 private:
  int values_ = 0;
  std::size_t bytes_ = 0;
};

// Checks the limits on the parser's events, so that an oversized document is never built in memory.
class LimitCheck : public YAML::EventHandler {
 public:
  void OnDocumentStart(const YAML::Mark& /*mark*/) override {}
  void OnDocumentEnd() override {}
  void OnNull(const YAML::Mark& mark, YAML::anchor_t /*anchor*/) override { size_.add(mark, 1, 0); }
  void OnScalar(const YAML::Mark& mark, const std::string& tag, YAML::anchor_t /*anchor*/,
                const std::string& /*value*/) override {
    size_.add(mark, 1, tag.size());
  }
  void OnAlias(const YAML::Mark& mark, YAML::anchor_t /*anchor*/) override {
    if (++aliases_ > kMaxAliases) refuse(mark, kMaxAliases, "aliases");
  }
  void OnSequenceStart(const YAML::Mark& mark, const std::string& tag, YAML::anchor_t /*anchor*/,
                       YAML::EmitterStyle::value /*style*/) override {
    descend(mark, tag);
  }
  void OnMapStart(const YAML::Mark& mark, const std::string& tag, YAML::anchor_t /*anchor*/,
                  YAML::EmitterStyle::value /*style*/) override {
    descend(mark, tag);
  }
  void OnSequenceEnd() override { --depth_; }
  void OnMapEnd() override { --depth_; }

 private:
  void descend(const YAML::Mark& mark, const std::string& tag) {
    size_.add(mark, 1, tag.size());
    if (++depth_ > kMaxNesting) refuse(mark, kMaxNesting, "levels of nesting");
  }

  int depth_ = 0;
  int aliases_ = 0;
  SizeLimit size_;
};

class Flattener {
 public:
  std::vector<YamlEntry> flatten(const YAML::Node& root) {
    std::vector<YamlEntry> entries;
    for (const auto& [name, section] : members_of(root)) {
      entries.push_back(entry_for(name, section));
      if (!section.value.IsMap()) continue;
      for (const auto& [key, member] : members_of(section.value)) {
        entries.push_back(entry_for(fmt::format("{}.{}", name, key), member));
      }
    }
    return entries;
  }

 private:
  struct Member {
    YAML::Node value;
    int line = 0;
  };
  using Members = std::map<std::string, Member>;

  // Assigning to a YAML::Node would change the document, so members are only ever inserted.
  Members members_of(const YAML::Node& mapping, int depth = 0) {  // NOLINT(misc-no-recursion)
    count(mapping);
    if (depth > kMaxNesting) refuse(mapping.Mark(), kMaxNesting, "levels of merged aliases");
    if (!mapping.IsMap())
      throw YAML::ParserException(mapping.Mark(), "expected 'key: value' lines");
    Members own;
    Members merged;
    for (const auto& pair : mapping) {
      count(pair.first);
      if (pair.first.Scalar() != "<<") {
        const auto [first, is_new] =
            own.emplace(pair.first.Scalar(), Member{pair.second, pair.first.Mark().line + 1});
        if (is_new) continue;
        throw YAML::ParserException(pair.first.Mark(),
                                    fmt::format("{} is on line {} too; join the two",
                                                excerpt(first->first), first->second.line));
      } else if (pair.second.IsSequence()) {
        for (const auto& source : pair.second) merged.merge(members_of(source, depth + 1));
      } else {
        merged.merge(members_of(pair.second, depth + 1));
      }
    }
    own.merge(merged);
    return own;
  }

  YamlEntry entry_for(const std::string& path, const Member& member) {
    using enum YamlEntry::Kind;
    const YAML::Node& value = member.value;
    size_.add(value.Mark(), 0, path.size() + value.Scalar().size());
    if (value.IsScalar()) return {path, kScalar, value.Scalar(), member.line};
    if (!value.IsSequence()) return {path, value.IsMap() ? kMapping : kEmpty, "", member.line};
    std::vector<std::string> items;
    for (const auto& item : value) {
      count(item);
      items.push_back(item.Scalar());
    }
    return {path, kList, fmt::format("{}", fmt::join(items, ",")), member.line};
  }

  void count(const YAML::Node& node) { size_.add(node.Mark(), 1, node.Scalar().size()); }

  SizeLimit size_;
};

// Adds a hint, since yaml-cpp's messages, such as "illegal map value", rarely say what to change.
std::string context_of(std::string_view text, const YAML::Mark& mark) {
  const std::vector<std::string_view> lines = split_at(text, '\n');
  if (mark.line < 0 || mark.line >= std::ssize(lines)) return {};
  const std::string_view line = lines[mark.line];
  if (text.starts_with("```")) return "; remove the lines of backticks";
  if (line.substr(0, line.find_first_not_of(" \t")).find('\t') != std::string_view::npos) {
    return "; indent with blanks, since YAML forbids tabs";
  }
  return line.empty() ? "" : fmt::format(", at {}", excerpt(trim_blanks(line)));
}

// A section precedes its keys. Aliases and merge keys are resolved.
// Errors start with `file` and the line number.
std::vector<YamlEntry> parse_yaml_entries(const std::string& text, const std::string& file) try {
  std::istringstream stream(text);
  YAML::Parser parser(stream);
  LimitCheck check;
  // After some stray characters, such as a comma, yaml-cpp returns empty documents for ever.
  constexpr int kMaxDocuments = 100;
  for (int documents = 0; parser.HandleNextDocument(check);) {
    if (++documents > kMaxDocuments) {
      throw input_error(fmt::format("{}: it is not one YAML document", file));
    }
  }
  std::vector<YamlEntry> entries;
  for (const YAML::Node& document : YAML::LoadAll(text)) {
    if (document.IsNull()) continue;
    if (!entries.empty()) {
      throw YAML::ParserException(document.Mark(), "a second document starts here; keep only one");
    }
    entries = Flattener().flatten(document);
  }
  return entries;
} catch (const YAML::Exception& error) {
  throw input_error(fmt::format("{}:{}: {}{}", file, error.mark.line + 1, error.msg,
                                context_of(text, error.mark)));
}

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
