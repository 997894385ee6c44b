// The table of all horovodrun options. The parser, --help, the man page and the shell completions
// are all generated from it.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "launcher/plan/options.h"

namespace hvd::launcher {

// The kinds of value that an option can take.
struct NoValue {};
struct TextValue {
  bool may_be_empty = false;
};
struct RealValue {
  double min = 0;
  double max = 0;
};
struct CoreListValue {};
struct PortRangeValue {};
struct IntegerValue {
  std::int64_t min = 0;
  std::int64_t max = 0;
};
// Two integers, a lower and an upper bound, both within this range.
struct RangeValue {
  std::int64_t min = 0;
  std::int64_t max = 0;
};
struct ChoiceValue {
  std::vector<std::string> words;  // Matched in any case, and passed on as spelled here.
};
using ValueSpec = std::variant<NoValue, TextValue, IntegerValue, RangeValue, RealValue,
                               CoreListValue, PortRangeValue, ChoiceValue>;

// A variable that an option sets for the ranks.
struct Export {
  std::string_view variable;
  std::string_view constant;   // The value to set, for an option that takes none.
  std::int64_t unit = 1;       // An integer value is multiplied by this.
  std::string_view only_with;  // If given, the variable is set only if this other one is.
};

// The key that sets the same option in the file of --config-file.
struct ConfigKey {
  std::string_view path;  // "section.key". Options that share one cannot be combined.
  std::string_view word;  // For a flag: the value of the key that turns it on.
};

struct OptionSpec {
  std::vector<std::string_view> names;  // The last one starts with two dashes.
  ValueSpec value;
  std::string_view placeholder;
  std::string_view help;
  Export exports;
  ConfigKey config;
  // Stores the value in Options. The value has already been checked against `value`.
  void (*store)(Options&, const std::string& value) = nullptr;
  // Options with the same label cannot be combined.
  std::string_view exclusive_label;
  // Marks a deprecated option, which --help leaves out.
  std::string_view replaced_by;
  // If false, only the last use counts.
  bool is_repeatable = false;
  // Set for an option that Horovod lacks. An ambiguous abbreviation then means Horovod's option.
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
