// The user as whom this process runs.
#pragma once

#include <string>

namespace hvd::launcher {

struct Account {
  std::string name;
  std::string home;
};

// From the user database, as ssh takes it. In a container that has no entry, from USER and HOME.
Account own_account();

}  // namespace hvd::launcher
