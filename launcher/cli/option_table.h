// Every option of horovodrun, as data. The parser and the help text are both made from it.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "launcher/plan/options.h"

namespace hvd::launcher {

// What an option takes.
struct NoValue {};
struct TextValue {};
struct IntegerValue {
  std::int64_t min = 0;
  std::int64_t max = 0;
};
struct ChoiceValue {
  std::vector<std::string> words;  // Matched in any case, and passed on as spelled here.
};
using ValueSpec = std::variant<NoValue, TextValue, IntegerValue, ChoiceValue>;

// A variable that an option sets for the ranks.
struct Export {
  std::string_view variable;
  std::string_view constant;  // The value, for an option that takes none.
  std::int64_t unit = 1;      // What an integer is multiplied by.
};

struct OptionSpec {
  std::vector<std::string_view> names;  // The last one starts with two dashes.
  ValueSpec value;
  std::string_view placeholder;
  std::string_view help;
  Export exports;
  // Gets a value that has passed `value`'s checks.
  void (*store)(Options&, const std::string& value) = nullptr;
  // Options with the same label cannot be combined.
  std::string_view exclusive_label;
  // Marks a deprecated option, which --help leaves out.
  std::string_view replaced_by;

  std::string_view name() const { return names.back(); }
  bool takes_value() const { return !std::holds_alternative<NoValue>(value); }
};

struct OptionGroup {
  std::string_view title;
  std::vector<OptionSpec> options;
};

const std::vector<OptionGroup>& option_table();

// Horovod's options that we refuse. Knowing them keeps an abbreviation from meaning something else
// here: -p is not short for -prefix-timestamp.
std::span<const std::string_view> unsupported_options();

}  // namespace hvd::launcher
