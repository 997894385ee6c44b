// Keeps the end of one rank's stderr, to show again if that rank caused the job to fail.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace hvd::launcher {

class LastLines {
 public:
  void add(std::string_view bytes);
  // At most ten lines, each truncated. Empty lines, and text that a progress bar overwrote, are
  // left out.
  std::vector<std::string> lines() const;

 private:
  std::string bytes_;
  bool is_cut_ = false;
};

}  // namespace hvd::launcher
