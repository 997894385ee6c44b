#include "launcher/system/account.h"

#include <pwd.h>
#include <unistd.h>

#include <array>

#include "common/environment.h"

namespace hvd::launcher {

Account own_account() {
  passwd entry{};
  passwd* found = nullptr;
  std::array<char, 16384> texts{};
  ::getpwuid_r(::getuid(), &entry, texts.data(), texts.size(), &found);
  if (found != nullptr) return {found->pw_name, found->pw_dir};
  const Environment environment = Environment::current();
  return {environment.text("USER").value_or(""), environment.text("HOME").value_or("/")};
}

}  // namespace hvd::launcher
