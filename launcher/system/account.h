// The user that this process runs as.
#pragma once

#include <string>

namespace hvd::launcher {

struct Account {
  std::string name;
  std::string home;
};

// Reads the user database, as ssh does. In a container that has no entry there, reads USER and
// HOME.
Account own_account();

}  // namespace hvd::launcher
