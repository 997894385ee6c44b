// Lines up the columns of a table.
#pragma once

#include <string>
#include <vector>

namespace hvd::launcher {

// Every row must have as many cells as the first.
std::string format_table(const std::vector<std::vector<std::string>>& rows);

}  // namespace hvd::launcher
