// Parses host lists, such as that of -H.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

namespace hvd::launcher {

// Expands Slurm's short form for many host names: node[01-04,07].

inline constexpr int kMaxHosts = 65536;

// Splits at the commas outside brackets, and drops blanks and empty entries.
std::vector<std::string_view> split_entries(std::string_view list);

// With several brackets, the last varies fastest. Throws if there would be more than kMaxHosts
// names.
std::vector<std::string> expand_ranges(std::string_view pattern);

// Hosts are identified by their names as typed, so one machine can act as several. Neither a name
// nor a user starts with a dash, or contains a character that is special to a shell.
struct Host {
  std::string name;
  int slots = 1;
  std::string user;  // The user to log in as. If empty, the remote shell chooses.

  bool operator==(const Host&) const = default;
};

// Collects hosts in order. A repeated name keeps the place of its first entry.
class HostList {
 public:
  enum class Repeats : std::uint8_t { kAddUp, kKeepLargest };

  explicit HostList(Repeats repeats = Repeats::kAddUp, int default_slots = 1)
      : repeats_(repeats), default_slots_(default_slots) {}

  // `entry` is [USER@]NAME[:SLOTS], where NAME may contain ranges or be an IPv6 address. `slots` is
  // a count that was given separately. Without any count, each name has the default.
  void add(std::string_view entry, std::optional<int> slots = std::nullopt);

  // Leaves out the hosts that have no slots.
  std::vector<Host> hosts() const;

 private:
  void merge(const Host& host);

  Repeats repeats_;
  int default_slots_;
  std::vector<Host> hosts_;
  std::unordered_map<std::string, std::size_t> positions_;
  std::size_t names_seen_ = 0;
};

// Reads "a:2,b,me@[::1]:4,node[01-04]:8".
std::vector<Host> parse_host_list(std::string_view list);

// Parses a whole number from `min` to kMaxRanks.
int parse_slots(std::string_view text, int min = 1);

std::int64_t total_slots(const std::vector<Host>& hosts);

}  // namespace hvd::launcher
