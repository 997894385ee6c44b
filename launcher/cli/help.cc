#include "launcher/cli/help.h"

#include <fmt/format.h>

#include <algorithm>
#include <sstream>
#include <utility>

namespace hvd::launcher {
namespace {

constexpr std::size_t kWidth = 80;
constexpr std::size_t kTextColumn = 30;

constexpr std::string_view kIntroduction =
    R"(Usage: horovodrun -np N [OPTION...] [--] [NAME=VALUE...] COMMAND [ARGUMENT...]

Runs N copies of COMMAND as one job. If one of them fails, the rest are ended.

  horovodrun -np 4 python train.py --epochs 3

Options go before the command, and any unique beginning of a name will do.
)";

constexpr std::string_view kClosing = R"(
Exit status: 0 if every rank succeeded; else that of the rank that failed first
(128+N for signal N); 2 for bad usage; 1 for anything else.
)";

// CLI11's formatter neither wraps text nor shows names such as -np.
std::string entry_for(const OptionSpec& option) {
  std::string entry;
  std::string line = fmt::format("  {}", fmt::join(option.names, ", "));
  if (option.takes_value()) line += fmt::format(" {}", option.placeholder);
  const auto end_line = [&] { entry += std::exchange(line, "") + '\n'; };
  if (line.size() + 2 > kTextColumn) end_line();

  std::istringstream words(description_of(option));
  for (std::string word; words >> word;) {
    if (line.size() + 1 + word.size() > kWidth) end_line();
    line.resize(std::max(line.size() + 1, kTextColumn), ' ');
    line += word;
  }
  end_line();
  return entry;
}

}  // namespace

std::string description_of(const OptionSpec& option) {
  std::string text(option.help);
  if (const auto* choice = std::get_if<ChoiceValue>(&option.value)) {
    text += fmt::format(" One of {}.", fmt::join(choice->words, ", "));
  }
  if (const Export& exports = option.exports; !exports.variable.empty()) {
    text += fmt::format(" Sets {}{}{}.", exports.variable, exports.constant.empty() ? "" : "=",
                        exports.constant);
  }
  return text.starts_with(' ') ? text.substr(1) : text;
}

std::string help_text() {
  std::string text(kIntroduction);
  for (const OptionGroup& group : option_table()) {
    text += fmt::format("\n{}:\n", group.title);
    for (const OptionSpec& option : group.options) {
      if (option.replaced_by.empty()) text += entry_for(option);
    }
  }
  return text.append(kClosing);
}

}  // namespace hvd::launcher
