#include "launcher/mpi/invocation.h"

#include <fmt/core.h>
#include <wordexp.h>

#include "common/scope_exit.h"
#include "common/variables.h"
#include "launcher/plan/input_text.h"

namespace hvd::launcher {

Environment foreign_environment(const Options& options, const Environment& inherited) {
  using namespace variables;
  Environment environment = inherited;
  for (const std::string_view name : std::initializer_list<std::string_view>{
           kRank, kSize, kHostname, kRendezvousAddress, kRendezvousPort, kSecret,
           "HOROVOD_LOCAL_RANK", "HOROVOD_LOCAL_SIZE", "HOROVOD_CROSS_RANK", "HOROVOD_CROSS_SIZE",
           "TORCHELASTIC_RUN_ID", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"}) {
    environment.unset(name);
  }
  environment.set("PYTHONUNBUFFERED", "1");
  for (const auto& [name, value] : options.exported) environment.set(name, value);
  for (const auto& [name, value] : options.assigned) environment.set(name, value);
  return environment;
}

std::vector<std::string> split_shell_words(std::string_view option, const std::string& text) {
  wordexp_t words{};
  // NOLINTNEXTLINE(concurrency-mt-unsafe): the launcher has one thread when it hands over.
  if (::wordexp(text.c_str(), &words, WRDE_NOCMD) != 0) {
    throw input_error(
        fmt::format("cannot split {}={} into words: close every quote, and put any of |&;<>(){{}}` "
                    "inside single quotes",
                    option, excerpt(text)));
  }
  const ScopeExit release([&] { ::wordfree(&words); });
  return {words.we_wordv, words.we_wordv + words.we_wordc};
}

}  // namespace hvd::launcher
