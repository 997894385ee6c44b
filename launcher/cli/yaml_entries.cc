#include "launcher/cli/yaml_entries.h"

#include <fmt/format.h>
#include <yaml-cpp/eventhandler.h>
#include <yaml-cpp/yaml.h>

#include <map>
#include <sstream>

#include "launcher/plan/input_text.h"

namespace hvd::launcher {
namespace {

constexpr int kMaxNesting = 32;
constexpr int kMaxAliases = 1000;
constexpr int kMaxValues = 10000;  // A few aliases can expand to billions of values.

[[noreturn]] void refuse(const YAML::Mark& mark, int limit, std::string_view things) {
  throw YAML::ParserException(mark, fmt::format("over the limit of {} {}", limit, things));
}

// Checks the limits on the parser's events, so that an oversized document is never built in memory.
class LimitCheck : public YAML::EventHandler {
 public:
  void OnDocumentStart(const YAML::Mark& /*mark*/) override {}
  void OnDocumentEnd() override {}
  void OnNull(const YAML::Mark& /*mark*/, YAML::anchor_t /*anchor*/) override {}
  void OnScalar(const YAML::Mark& /*mark*/, const std::string& /*tag*/, YAML::anchor_t /*anchor*/,
                const std::string& /*value*/) override {}
  void OnAlias(const YAML::Mark& mark, YAML::anchor_t /*anchor*/) override {
    if (++aliases_ > kMaxAliases) refuse(mark, kMaxAliases, "aliases");
  }
  void OnSequenceStart(const YAML::Mark& mark, const std::string& /*tag*/,
                       YAML::anchor_t /*anchor*/, YAML::EmitterStyle::value /*style*/) override {
    descend(mark);
  }
  void OnMapStart(const YAML::Mark& mark, const std::string& /*tag*/, YAML::anchor_t /*anchor*/,
                  YAML::EmitterStyle::value /*style*/) override {
    descend(mark);
  }
  void OnSequenceEnd() override { --depth_; }
  void OnMapEnd() override { --depth_; }

 private:
  void descend(const YAML::Mark& mark) {
    if (++depth_ > kMaxNesting) refuse(mark, kMaxNesting, "levels of nesting");
  }

  int depth_ = 0;
  int aliases_ = 0;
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
        own.erase(pair.first.Scalar());
        own.emplace(pair.first.Scalar(), Member{pair.second, pair.first.Mark().line + 1});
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
    if (value.IsScalar()) return {path, kScalar, value.Scalar(), member.line};
    if (!value.IsSequence()) return {path, value.IsMap() ? kMapping : kEmpty, "", member.line};
    std::vector<std::string> items;
    for (const auto& item : value) {
      count(item);
      items.push_back(item.Scalar());
    }
    return {path, kList, fmt::format("{}", fmt::join(items, ",")), member.line};
  }

  void count(const YAML::Node& node) {
    if (++values_ > kMaxValues) refuse(node.Mark(), kMaxValues, "values, with aliases expanded");
  }

  int values_ = 0;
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

}  // namespace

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

}  // namespace hvd::launcher
