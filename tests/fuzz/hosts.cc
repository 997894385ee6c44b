// Fuzzes every way to name hosts.
//
//   input = a line that names the parser, its text
#include "launcher/plan/hosts.h"

#include <fmt/core.h>

#include <algorithm>
#include <set>
#include <string>

#include "common/variables.h"
#include "launcher/plan/allocation.h"
#include "launcher/plan/hostfile.h"
#include "target.h"

namespace hvd::fuzz {
namespace {

using launcher::Host;

constexpr ErrorKind kRefusal = ErrorKind::kInvalidArgument;

bool is_safe_in_a_command(std::string_view word, std::string_view punctuation) {
  return !word.starts_with('-') && std::ranges::all_of(word, [&](char letter) {
    return (letter >= 'a' && letter <= 'z') || (letter >= 'A' && letter <= 'Z') ||
           (letter >= '0' && letter <= '9') || punctuation.find(letter) != std::string_view::npos;
  });
}

void check_hosts(const std::vector<Host>& hosts) {
  require(std::ssize(hosts) <= launcher::kMaxHosts, "the limit on hosts holds");
  // Check only the ends of a long list, or the fuzzer would spend most of its time here.
  constexpr std::ptrdiff_t kAtEachEnd = 50;
  std::vector<Host> sample = hosts;
  if (std::ssize(sample) > 2 * kAtEachEnd) {
    sample.erase(sample.begin() + kAtEachEnd, sample.end() - kAtEachEnd);
  }
  std::string list;
  std::set<std::string> names;
  for (const Host& host : sample) {
    require(!host.name.empty() && names.insert(host.name).second, "each host has its own name");
    require(is_safe_in_a_command(host.name, "._-:%"), "no shell acts on a host's name");
    require(is_safe_in_a_command(host.user, "._-@"), "no shell acts on a user's name");
    require(host.slots >= 1 && host.slots <= kMaxRanks, "the limits on slots hold");
    const bool is_ipv6 = host.name.find(':') != std::string::npos;
    list += fmt::format("{}{}{}:{},", host.user, host.user.empty() ? "" : "@",
                        is_ipv6 ? '[' + host.name + ']' : host.name, host.slots);
  }
  require(list.empty() || launcher::parse_host_list(list) == sample, "hosts survive a round trip");
}

// A parser's errors quote their input, and go to a terminal.
template <typename Parser>
std::optional<std::vector<Host>> try_parser(Parser parse) {
  try {
    std::vector<Host> hosts = parse();
    check_hosts(hosts);
    return hosts;
  } catch (const Error& error) {
    const auto is_printable = [](char letter) { return letter >= ' ' && letter <= '~'; };
    require(error.kind() == kRefusal, "bad input is called so");
    require(std::ranges::all_of(std::string_view(error.what()), is_printable),
            "an error is one printable line");
    return std::nullopt;
  }
}

launcher::FileReader reader_of(std::string_view text) {
  return [text](const std::string&, std::size_t) { return std::string(text); };
}

void try_hostfile(std::string_view text) {
  const auto read = [](std::string_view bytes) {
    return try_parser([&] { return launcher::read_hostfile("file", reader_of(bytes)).hosts; });
  };
  const auto hosts = read(text);
  require(!hosts || !hosts->empty(), "a hostfile without hosts is refused");

  std::string from_windows = "\xef\xbb\xbf# a comment\r\n";
  for (const char letter : text) from_windows.append(letter == '\n' ? "\r" : "").push_back(letter);
  require(read(from_windows) == hosts, "comments and line endings make no difference");
}

void try_ranges(std::string_view pattern) {
  const auto names = unless_refused(kRefusal, [&] { return launcher::expand_ranges(pattern); });
  if (!names) return;
  require(!names->empty() && std::ssize(*names) <= launcher::kMaxHosts, "the limit on names holds");
  for (const std::string& name : *names) {
    require(name.find('[') == std::string::npos, "every range is expanded");
    require(name.starts_with(pattern.substr(0, pattern.find('['))), "each name keeps the stem");
  }
}

// The input is lines of NAME=VALUE, an empty line, and then the content of every file
// and the output of every command.
void try_schedulers(Cutter text) {
  Environment environment;
  for (std::string_view line = text.line(); !line.empty(); line = text.line()) {
    line = line.substr(0, line.find('\0'));  // As in a real environment.
    const std::size_t equals = line.find('=');
    environment.set(line.substr(0, equals), std::string(line.substr(equals + 1)));
  }
  const auto try_scheduler = [](auto find) {
    const auto allocation = unless_refused(kRefusal, find).value_or(std::nullopt);
    if (allocation) check_hosts(allocation->hosts);
    require(!allocation || !allocation->hosts.empty(), "an allocation has hosts");
  };
  const launcher::FileReader read = reader_of(text.rest());
  const launcher::CommandRunner run = [&](const launcher::Words&) { return read("", 0); };
  try_scheduler([&] { return launcher::find_slurm_allocation(environment, run); });
  try_scheduler([&] { return launcher::find_pbs_allocation(environment, read); });
  try_scheduler([&] { return launcher::find_lsf_allocation(environment, read, run); });
  try_scheduler([&] { return launcher::find_grid_engine_allocation(environment, read); });
}

}  // namespace

void try_input(std::string_view input) {
  Cutter cutter(input);
  const std::string_view parser = cutter.line();
  const std::string_view text = cutter.rest();
  if (parser == "list") try_parser([&] { return launcher::parse_host_list(text); });
  if (parser == "discovery")
    try_parser([&] { return launcher::parse_discovered_hosts(text, 2).hosts; });
  if (parser == "ranges") try_ranges(text);
  if (parser == "hostfile") try_hostfile(text);
  if (parser == "scheduler") try_schedulers(cutter);
}

}  // namespace hvd::fuzz
