// Every option of horovodrun, as data. The parser and the help text are both made from it.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "launcher/plan/options.h"

namespace hvd::launcher {

// What an option takes.
struct NoValue {};
struct TextValue {
  bool may_be_empty = false;
};
struct RealValue {
  double min = 0;
  double max = 0;
};
struct CoreListValue {};
struct IntegerValue {
  std::int64_t min = 0;
  std::int64_t max = 0;
};
// Two words: a lower and an upper end, within these.
struct RangeValue {
  std::int64_t min = 0;
  std::int64_t max = 0;
};
struct ChoiceValue {
  std::vector<std::string> words;  // Matched in any case, and passed on as spelled here.
};
using ValueSpec = std::variant<NoValue, TextValue, IntegerValue, RangeValue, RealValue,
                               CoreListValue, ChoiceValue>;

// A variable that an option sets for the ranks.
struct Export {
  std::string_view variable;
  std::string_view constant;   // The value, for an option that takes none.
  std::int64_t unit = 1;       // What an integer is multiplied by.
  std::string_view only_with;  // Another variable, without which this one is not set.
};

// How the file of --config-file says the same as an option.
struct ConfigKey {
  std::string_view path;  // "section.key". Options that share one cannot be combined.
  std::string_view word;  // For an option that takes no value: the key's value that means it.
};

struct OptionSpec {
  std::vector<std::string_view> names;  // The last one starts with two dashes.
  ValueSpec value;
  std::string_view placeholder;
  std::string_view help;
  Export exports;
  ConfigKey config;
  // Gets a value that has passed `value`'s checks.
  void (*store)(Options&, const std::string& value) = nullptr;
  // Options with the same label cannot be combined.
  std::string_view exclusive_label;
  // Marks a deprecated option, which --help leaves out.
  std::string_view replaced_by;
  // Otherwise only the last use counts.
  bool is_repeatable = false;
  // Horovod lacks it, so it yields any abbreviation that also fits one of Horovod's.
  bool is_ours = false;

  std::string_view name() const { return names.back(); }
  bool takes_value() const { return !std::holds_alternative<NoValue>(value); }
};

struct OptionGroup {
  std::string_view title;
  std::vector<OptionSpec> options;
};

const std::vector<OptionGroup>& option_table();
// The same options, without their groups.
const std::vector<const OptionSpec*>& all_options();

}  // namespace hvd::launcher
