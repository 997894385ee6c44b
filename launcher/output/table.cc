#include "launcher/output/table.h"

#include <algorithm>

namespace hvd::launcher {

std::string format_table(const std::vector<std::vector<std::string>>& rows) {
  std::vector<std::size_t> widths(rows.front().size());
  for (const std::vector<std::string>& row : rows) {
    for (std::size_t column = 0; column < widths.size(); ++column) {
      widths[column] = std::max(widths[column], row[column].size());
    }
  }
  std::string text;
  for (const std::vector<std::string>& row : rows) {
    for (std::size_t column = 0; column + 1 < widths.size(); ++column) {
      text.append(row[column]).append(widths[column] + 2 - row[column].size(), ' ');
    }
    text.append(row.back()).push_back('\n');
  }
  return text;
}

}  // namespace hvd::launcher
