#include "launcher/agent/pmi1_server.h"

#include <fmt/core.h>

#include <algorithm>

#include "common/environment.h"
#include "common/error.h"

namespace hvd::launcher {
namespace {

// MPICH's own limits, which its buffers are sized for.
constexpr std::size_t kMaxKey = 64;
constexpr std::size_t kMaxValue = 1024;

// Removes the text up to and including the next `end`, and returns the text before it.
std::string_view take_until(char end, std::string_view& text) {
  const std::string_view taken = text.substr(0, text.find(end));
  text.remove_prefix(std::min(text.size(), taken.size() + 1));
  return taken;
}

// The value of `name` in a line of name=value words, or empty.
std::string_view field(std::string_view line, std::string_view name) {
  while (!line.empty()) {
    std::string_view word = take_until(' ', line);
    if (take_until('=', word) == name) return word;
  }
  return {};
}

// Runs of hosts, each as (first host, number of hosts, ranks on each).
std::string describe_placement(const MpiWorld& world) {
  std::string text = "(vector";
  for (auto first = world.hosts.begin(); first != world.hosts.end();) {
    const auto end = std::find_if(first, world.hosts.end(),
                                  [&](const auto& host) { return host.size != first->size; });
    text += fmt::format(",({},{},{})", first - world.hosts.begin(), end - first, first->size);
    first = end;
  }
  return text + ')';
}

}  // namespace

// MPICH derives the job's id from this name and may print it, so use only a part of the secret
// name.
Pmi1Server::Pmi1Server(const MpiWorld& world)
    : name_(world.name.substr(0, world.name.size() / 3)), size_(world.size()) {
  // If the mapping is too long and left out, the ranks compare their host names instead.
  if (std::string placement = describe_placement(world); placement.size() < kMaxValue / 2) {
    store_.emplace("PMI_process_mapping", std::move(placement));
  }
}

Pmi1Server::Outcome Pmi1Server::handle(int rank, std::string_view line) {
  const std::string_view command = field(line, "cmd");
  if (command == "initack") {
    return {fmt::format("cmd=initack\ncmd=set size={}\ncmd=set rank={}\ncmd=set debug=0\n", size_,
                        rank)};
  }
  if (command == "init") {
    return {fmt::format("cmd=response_to_init pmi_version=1 pmi_subversion=1 rc={}\n",
                        field(line, "pmi_version") == "1" ? 0 : -1)};
  }
  if (command == "get_maxes") {
    return {fmt::format("cmd=maxes kvsname_max=256 keylen_max={} vallen_max={} rc=0\n", kMaxKey,
                        kMaxValue)};
  }
  if (command == "get_appnum") return {"cmd=appnum appnum=0 rc=0\n"};
  if (command == "get_my_kvsname") return {fmt::format("cmd=my_kvsname kvsname={} rc=0\n", name_)};
  if (command == "get_universe_size") {
    return {fmt::format("cmd=universe_size size={} rc=0\n", size_)};
  }
  if (command == "put") {
    const std::string entry = fmt::format("{} {}\n", field(line, "key"), field(line, "value"));
    learn(entry);
    new_entries_ += entry;
    return {"cmd=put_result rc=0 msg=success\n"};
  }
  if (command == "get") {
    const auto found = store_.find(field(line, "key"));
    if (found == store_.end()) return {"cmd=get_result rc=-1 msg=key_not_found value=unknown\n"};
    return {fmt::format("cmd=get_result rc=0 msg=success value={}\n", found->second)};
  }
  if (command == "barrier_in") return {.effect = Effect::kBarrier};
  if (command == "finalize") return {"cmd=finalize_ack\n", Effect::kFinalize};
  if (command == "abort") {
    const auto code = parse_integer(field(line, "exitcode")).value_or(1);
    return {.effect = Effect::kAbort, .exit_code = static_cast<int>(code & 0xff)};
  }
  if (command.ends_with("_name")) {  // Publish, unpublish and lookup.
    return {fmt::format("cmd={}_result rc=1 msg=horovodrun_has_no_name_service\n",
                        command.substr(0, command.find('_')))};
  }
  throw Error(ErrorKind::kProtocol,
              field(line, "mcmd") == "spawn"
                  ? "it tried to start processes through MPI"
                  : fmt::format("it sent '{:.80}', which is not in version 1 of PMI", line));
}

void Pmi1Server::learn(std::string_view entries) {
  while (!entries.empty()) {
    std::string_view entry = take_until('\n', entries);
    const std::string key(take_until(' ', entry));
    store_.insert_or_assign(key, std::string(entry));
  }
}

}  // namespace hvd::launcher
