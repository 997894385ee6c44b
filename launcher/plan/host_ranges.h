// Expands Slurm's short form for many host names: node[01-04,07].
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace hvd::launcher {

inline constexpr int kMaxHosts = 65536;

// Splits at the commas outside brackets, and drops blanks and empty entries.
std::vector<std::string_view> split_entries(std::string_view list);

// With several brackets, the last varies fastest. Throws if there would be more than kMaxHosts
// names.
std::vector<std::string> expand_ranges(std::string_view pattern);

}  // namespace hvd::launcher
