// Keeps the end of one rank's error output, to be shown again if that rank is to blame.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace hvd::launcher {

class LastLines {
 public:
  void add(std::string_view bytes);
  // At most ten, each cut short, and without empty ones or what a progress bar has overwritten.
  std::vector<std::string> lines() const;

 private:
  std::string bytes_;
  bool is_cut_ = false;
};

}  // namespace hvd::launcher
