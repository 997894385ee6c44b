#include "launcher/cli/status.h"

#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <optional>
#include <thread>

#include "common/error.h"
#include "common/printable.h"
#include "common/thread.h"
#include "launcher/cli/status_format.h"
#include "launcher/job/status_registry.h"
#include "launcher/system/text.h"
#include "net/blocking_io.h"
#include "net/dial.h"
#include "net/frame.h"
#include "net/peer_identity.h"
#include "net/port_range.h"

namespace hvd::launcher {
namespace {

constexpr std::chrono::seconds kAnswerLimit{8};
constexpr std::chrono::seconds kRefreshPeriod{2};
constexpr std::size_t kReadBytes = 16384;
constexpr std::size_t kMaxQueriesAtOnce = 32;

// Both are empty if the job has ended, or was not asked for.
struct Finding {
  std::optional<JobStatus> status;
  std::string trouble;
};

bool is_wanted(const JobIdentity& job, const StatusOptions& options) {
  return options.pid.value_or(job.pid) == job.pid &&
         (options.job.empty() || std::ranges::count(job.ids, options.job) > 0);
}

// `tls` is null for a Unix socket. Returns nothing if the launcher has just exited.
std::optional<JobStatus> ask(const Descriptor& socket, Tls* tls, bool with_stacks) {
  std::string request;
  append_frame(request, with_stacks ? kAskForStacks : "");
  if (tls != nullptr) tls->send(request);
  const WaitLimit wait_limit{Deadline::after(kAnswerLimit)};
  send_all(socket, tls != nullptr ? tls->take_output() : request, wait_limit);
  FrameDecoder decoder(kMaxStatusFrame);

  while (true) {
    if (const auto frame = decoder.next()) return decode_job_status(*frame);
    const std::string bytes = receive_some(socket, kReadBytes, wait_limit);
    if (bytes.empty()) return std::nullopt;
    decoder.feed(tls != nullptr ? tls->receive(bytes) : bytes);
  }
}

// Returns no socket if the launcher has just exited.
Descriptor connect_to_launcher(const std::string& token) try {
  return connect_to(status_socket_of(token), {Deadline::after(kAnswerLimit)});
} catch (const Error&) {
  return {};
}

Finding ask_on_this_host(const std::string& token, const StatusOptions& options) {
  const Descriptor socket = connect_to_launcher(token);
  const auto pid = socket ? own_process_at(socket) : std::nullopt;
  if (!pid || (*pid != 0 && options.pid.value_or(*pid) != *pid)) return {};
  try {
    return {ask(socket, nullptr, options.with_stacks)};
  } catch (const Error& error) {
    return {.trouble =
                fmt::format("cannot ask job {}, which may be suspended: {}", *pid, error.what())};
  }
}

Finding ask_on_another_host(const Registry::File& file, const RegistryEntry& entry,
                            const StatusOptions& options) {
  const WaitLimit wait_limit{Deadline::after(kAnswerLimit)};
  bool has_connected = false;
  try {
    auto [socket, tls] =
        dial_encrypted(entry.addresses, entry.port, Secret(entry.secret), wait_limit).connection;
    has_connected = true;
    return {ask(socket, &tls, options.with_stacks)};
  } catch (const Error& error) {
    // A closed port proves nothing, since a firewall may reject the connection.
    if (!has_connected && file.is_stale) {
      file.remove();
      return {};
    }
    return {
        .trouble = fmt::format(
            "cannot ask job {} on {}, which may be killed or suspended, or its host down: {}. {}",
            printable(id_of(entry.identity)), printable(entry.identity.host), error.what(),
            kFirewallAdvice)};
  }
}

using Query = std::function<Finding()>;

std::vector<Query> plan_queries(const std::vector<Registry::File>& files,
                                const StatusOptions& options) {
  // These are listed after the files, and a launcher listens before it writes its file.
  std::vector<std::string> tokens = list_local_tokens();
  const std::string here = own_network_namespace();
  std::vector<Query> queries;
  for (const Registry::File& file : files) {
    if (!file.entry) {
      if (file.is_stale) file.remove();
      if (file.is_stale || options.pid || !options.job.empty()) continue;
      queries.emplace_back([&file] {
        return Finding{.trouble = fmt::format("cannot ask the job of {}, since another version of "
                                              "Roundel has started it",
                                              printable(file.path.string()))};
      });
      continue;
    }
    const RegistryEntry& entry = *file.entry;
    if (!is_wanted(entry.identity, options)) {
      std::erase(tokens, entry.identity.token);
    } else if (here.empty() || entry.network_namespace != here) {
      std::erase(tokens, entry.identity.token);
      queries.emplace_back([&] { return ask_on_another_host(file, entry, options); });
    } else if (std::ranges::count(tokens, entry.identity.token) == 0) {
      file.remove();
    }
  }
  for (const std::string& token : tokens) {
    queries.emplace_back([token, &options] { return ask_on_this_host(token, options); });
  }
  return queries;
}

// A host that is down costs its time limit once, and not once for each job.
std::vector<Finding> run_together(const std::vector<Query>& queries) {
  std::vector<Finding> findings(queries.size());
  std::atomic<std::size_t> next = 0;
  std::vector<std::jthread> threads;
  while (threads.size() < std::min(queries.size(), kMaxQueriesAtOnce)) {
    const SignalBlock block;
    threads.emplace_back([&] {
      for (std::size_t index = next++; index < queries.size(); index = next++) {
        findings[index] = queries[index]();
      }
    });
  }
  threads.clear();
  return findings;
}

std::string explain_no_job(const StatusOptions& options, const std::optional<Registry>& registry) {
  const std::string which = !options.job.empty() ? " " + excerpt(options.job)
                            : options.pid        ? fmt::format(" {}", *options.pid)
                                                 : "";
  return fmt::format(
      "you have no job{} on this machine{}. Jobs on other hosts are found only through a folder "
      "that both hosts share and that the job can write, which {} chooses",
      which, registry ? ", and none is listed in " + printable(registry->folder().string()) : "",
      kRegistryVariable);
}

}  // namespace

StatusAnswer ask_for_status(const StatusOptions& options) {
  StatusAnswer answer;
  const auto registry = Registry::find(Environment::current());
  std::vector<Registry::File> files;
  std::string unreadable;
  try {
    if (registry) files = registry->list();
  } catch (const Error& error) {
    unreadable = error.what();
  }
  std::vector<JobStatus> jobs;
  for (Finding& finding : run_together(plan_queries(files, options))) {
    if (!finding.trouble.empty()) answer.troubles.push_back(std::move(finding.trouble));
    if (finding.status && is_wanted(finding.status->identity, options)) {
      jobs.push_back(std::move(*finding.status));
    }
  }
  if (jobs.empty() && answer.troubles.empty()) {
    if (!unreadable.empty()) answer.troubles.push_back(unreadable);
    answer.troubles.push_back(explain_no_job(options, registry));
  }
  std::ranges::sort(jobs, std::greater<>(), &JobStatus::milliseconds);
  if (options.as_json) {
    return {format_as_json(jobs, options.with_stacks, options.watches), answer.troubles};
  }
  for (const JobStatus& job : jobs) {
    answer.text += (answer.text.empty() ? "" : "\n") + format_as_table(job, options.with_stacks);
  }
  return answer;
}

// It goes on without a job, since that may still be in the scheduler's queue, or be requeued.
void watch_status(const StatusOptions& options,
                  const std::function<void(const std::string&)>& show) {
  constexpr std::string_view kClearScreen = "\x1b[H\x1b[2J";
  const bool redraws = ::isatty(STDOUT_FILENO) != 0 && !options.as_json;
  while (true) {
    const StatusAnswer answer = ask_for_status(options);
    std::string troubles;
    for (const std::string& trouble : answer.troubles) troubles += "horovodrun: " + trouble + '\n';
    if (options.as_json) {
      show(answer.text);
      fmt::print(stderr, "{}", troubles);
    } else {
      show(fmt::format("{}{}{}{}", redraws ? kClearScreen : "", answer.text, troubles,
                       redraws ? "" : "\n"));
    }
    std::this_thread::sleep_for(kRefreshPeriod);
  }
}

}  // namespace hvd::launcher
