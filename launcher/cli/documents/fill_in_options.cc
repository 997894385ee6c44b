// The build runs `fill_in_options TEMPLATE DOCUMENT` to make the man page and the completion
// scripts. It copies TEMPLATE, and replaces the line that holds @OPTIONS@ with the option table, in
// the language that TEMPLATE's extension names.
#include <fmt/format.h>

#include <cstdio>
#include <exception>
#include <filesystem>
#include <fstream>
#include <map>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "launcher/cli/help.h"
#include "launcher/cli/option_table.h"

namespace hvd::launcher {
namespace {

// ---- Formats the option table for the man page, and for the completion scripts of three shells.

// How each shell completes an option's value.
struct Offer {
  std::string bash;  // A case label in horovodrun.bash.
  std::string zsh;
  std::string fish;
};

Offer offer_for(const OptionSpec& option) {
  if (const auto* choice = std::get_if<ChoiceValue>(&option.value)) {
    const std::string words = fmt::format("{}", fmt::join(choice->words, " "));
    return {"choice " + words, fmt::format("({})", words), fmt::format("-xa '{}'", words)};
  }
  if (option.placeholder == "FILE") return {"file", "_files", "-rF"};
  if (option.placeholder == "DIR") {
    return {"directory", "_files -/", "-xa '(__fish_complete_directories)'"};
  }
  if (option.placeholder == "CMD") {
    return {"command", "_cmdstring", "-rFa '(__fish_complete_command)'"};
  }
  if (option.placeholder.starts_with("HOST")) {
    return {"host", "_sequence _hosts", "-xa '(__fish_complete_list , __fish_print_hostnames)'"};
  }
  if (option.name().starts_with("--network-interface")) {
    return {"interface", "_sequence _net_interfaces",
            "-xa '(__fish_complete_list , __fish_print_interfaces)'"};
  }
  return {"other", " ", "-x"};
}

int value_count(const OptionSpec& option) {
  if (std::holds_alternative<RangeValue>(option.value)) return 2;
  return option.takes_value() ? 1 : 0;
}

std::vector<const OptionSpec*> current_options() {
  std::vector<const OptionSpec*> options = all_options();
  std::erase_if(options, [](const OptionSpec* option) { return !option->replaced_by.empty(); });
  return options;
}

// The first sentence of the help text, since a completion menu has one line for each option.
std::string summary_of(const OptionSpec& option) {
  std::string text = description_of(option);
  text = text.substr(0, text.find(". "));
  if (text.ends_with('.')) text.pop_back();
  return text;
}

std::string escape(std::string_view text, const std::map<char, std::string_view>& escapes) {
  std::string escaped;
  for (const char each : text) {
    const auto found = escapes.find(each);
    escaped += found == escapes.end() ? std::string_view(&each, 1) : found->second;
  }
  return escaped;
}

// Escapes dashes and quotes, which roff would typeset so that they cannot be searched for or
// pasted.
std::string roff(std::string_view text) {
  return escape(text, {{'\\', "\\e"}, {'-', "\\-"}, {'\'', "\\(aq"}, {'"', "\\(dq"}});
}

std::string man_entry(const OptionSpec& option) {
  const std::string names = roff(fmt::format("{}", fmt::join(option.names, ", ")));
  const std::string description = option.replaced_by.empty()
                                      ? description_of(option)
                                      : fmt::format("Deprecated: use {}.", option.replaced_by);
  std::string entry = fmt::format(".TP\n\\fB{}\\fR", names);
  if (option.takes_value()) entry += fmt::format(" \\fI{}\\fR", roff(option.placeholder));
  return entry + fmt::format("\n\\&{}\n", roff(description));
}

std::string zsh_text(std::string_view text) {
  return escape(text, {{'\\', "\\\\"}, {'\'', "'\\''"}, {'[', "\\["}, {']', "\\]"}, {':', "\\:"}});
}

std::string man_entries() {
  std::string text;
  for (const OptionGroup& group : option_table()) {
    text += fmt::format(".SS \"{}\"\n", roff(group.title));
    for (const OptionSpec& option : group.options) text += man_entry(option);
  }
  return text;
}

std::string bash_entries() {
  std::string text;
  for (const OptionSpec* option : current_options()) {
    for (const std::string_view name : option->names) {
      text +=
          fmt::format("    [{}]='{} {}'\n", name, value_count(*option), offer_for(*option).bash);
    }
  }
  return text;
}

std::string zsh_entries() {
  std::string text;
  for (const OptionSpec* option : current_options()) {
    std::string values;
    for (int index = 0; index < value_count(*option); ++index) {
      values += fmt::format(":{}:{}", zsh_text(option->placeholder), offer_for(*option).zsh);
    }
    for (const std::string_view name : option->names) {
      const bool takes_equals = option->takes_value() && name.starts_with("--");
      text += fmt::format("  '{}{}{}[{}]{}'\n", option->is_repeatable ? "*" : "", name,
                          takes_equals ? "=" : "", zsh_text(summary_of(*option)), values);
    }
  }
  return text;
}

std::string fish_entries() {
  std::string text;
  for (const OptionSpec* option : current_options()) {
    const std::string summary = escape(summary_of(*option), {{'\\', "\\\\"}, {'\'', "\\'"}});
    for (const std::string_view name : option->names) {
      text += fmt::format("__horovodrun_add {} {} -d '{}' {}\n", name, value_count(*option),
                          summary, option->takes_value() ? offer_for(*option).fish : "-f");
    }
  }
  return text;
}

std::string entries_for(const std::filesystem::path& template_file) {
  if (template_file.extension() == ".man") return man_entries();
  if (template_file.extension() == ".bash") return bash_entries();
  if (template_file.extension() == ".zsh") return zsh_entries();
  if (template_file.extension() == ".fish") return fish_entries();
  throw std::runtime_error("no language has the extension of " + template_file.string());
}

void fill_in(const std::filesystem::path& template_file, const std::filesystem::path& document) {
  std::ifstream input(template_file);
  if (!input) throw std::runtime_error("cannot read " + template_file.string());
  std::ofstream output(document);
  for (std::string line; std::getline(input, line);) {
    output << (line.ends_with("@OPTIONS@") ? entries_for(template_file) : line + '\n');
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
