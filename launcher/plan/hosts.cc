#include "launcher/plan/hosts.h"

#include <fmt/core.h>

#include <algorithm>
#include <map>

#include "common/environment.h"
#include "common/error.h"
#include "common/variables.h"

namespace hvd::launcher {
namespace {

constexpr std::size_t kMaxNameLength = 253;  // The longest name in DNS.

Error invalid_host(std::string_view entry, std::string_view reason) {
  return {ErrorKind::kInvalidArgument, fmt::format("Invalid host input '{}': {}", entry, reason)};
}

std::string_view trim(std::string_view text) {
  constexpr std::string_view kBlanks = " \t\r\n";
  text.remove_prefix(std::min(text.find_first_not_of(kBlanks), text.size()));
  return text.substr(0, text.find_last_not_of(kBlanks) + 1);
}

// A leading dash would read as an option to a remote shell.
bool is_name(std::string_view name, std::string_view punctuation) {
  const auto is_allowed = [&](char letter) {
    return (letter >= 'a' && letter <= 'z') || (letter >= 'A' && letter <= 'Z') ||
           (letter >= '0' && letter <= '9') || punctuation.find(letter) != std::string_view::npos;
  };
  return !name.empty() && name.size() <= kMaxNameLength && name.front() != '-' &&
         std::ranges::all_of(name, is_allowed);
}

Host parse_host(std::string_view entry) {
  const std::size_t colon = entry.ends_with(']') ? std::string_view::npos : entry.rfind(':');
  std::string_view name = entry.substr(0, colon);
  const bool is_ipv6 = name.starts_with('[') && name.ends_with(']');
  if (is_ipv6) name = name.substr(1, name.size() - 2);
  if (!is_name(name, is_ipv6 ? "._-:%" : "._-")) {
    throw invalid_host(entry, "write NAME:SLOTS, as in node1:4 or [::1]:4");
  }
  if (colon == std::string_view::npos) return {.name = std::string(name)};

  const auto slots = parse_integer(entry.substr(colon + 1));
  if (!slots || *slots < 1 || *slots > kMaxRanks) {
    throw invalid_host(entry, fmt::format("slots must be a whole number from 1 to {}", kMaxRanks));
  }
  return {.name = std::string(name), .slots = static_cast<int>(*slots)};
}

std::vector<Host> merge_repeated(const std::vector<Host>& entries) {
  std::vector<Host> hosts;
  std::map<std::string_view, std::size_t> positions;
  for (const Host& entry : entries) {
    const auto [position, is_new] = positions.emplace(entry.name, hosts.size());
    if (is_new) hosts.push_back({.name = entry.name, .slots = 0});
    int& slots = hosts[position->second].slots;
    slots += entry.slots;
    if (slots > kMaxRanks) {
      throw invalid_host(entry.name, fmt::format("its slots add up to over {}", kMaxRanks));
    }
  }
  return hosts;
}

}  // namespace

std::vector<Host> parse_host_list(std::string_view list) {
  std::vector<Host> entries;
  for (std::size_t begin = 0; begin < list.size();) {
    const std::size_t end = std::min(list.find(',', begin), list.size());
    const std::string_view entry = trim(list.substr(begin, end - begin));
    if (!entry.empty()) entries.push_back(parse_host(entry));
    begin = end + 1;
  }
  if (entries.empty()) throw invalid_host(list, "the list names no host");
  return merge_repeated(entries);
}

}  // namespace hvd::launcher
