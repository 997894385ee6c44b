#include "net/address_choice.h"

#include <fmt/format.h>

#include <algorithm>
#include <set>
#include <thread>

#include "common/variables.h"
#include "common/wire.h"
#include "net/dial.h"
#include "net/link_health.h"
#include "net/link_probe.h"
#include "net/port_range.h"

namespace hvd {
namespace {

// A probe is short and hosts are busy at start-up, so only a clear lead overrules the reported
// speed.
constexpr std::uint64_t kClearLead = 3;

struct Record {
  int answers = 0;
  bool has_failed = false;
  std::uint64_t probe_microseconds = 0;

  bool beats(const Record& earlier) const {
    if (answers != earlier.answers) return answers > earlier.answers;
    return probe_microseconds > 0 && probe_microseconds * kClearLead < earlier.probe_microseconds;
  }
};

Record record_of(std::size_t address, const std::vector<Findings>& by_prober) {
  Record record;
  for (const Findings& findings : by_prober) {
    const Finding& finding = findings.at(address);
    record.answers += finding.has_answered ? 1 : 0;
    record.has_failed |= finding.has_failed;
    record.probe_microseconds = std::max(record.probe_microseconds, finding.probe_microseconds);
  }
  return record;
}

}  // namespace

std::optional<std::size_t> best_address(const std::vector<Interface>& offered,
                                        const std::vector<Findings>& by_prober,
                                        AddressFamily family) {
  std::optional<std::size_t> best;
  Record best_record;
  for (std::size_t index = 0; index < offered.size(); ++index) {
    if (family != AddressFamily::kAny &&
        offered[index].is_ipv6() != (family == AddressFamily::kIpv6))
      continue;
    const Record record = record_of(index, by_prober);
    if (record.has_failed || !record.beats(best_record)) continue;
    best = index;
    best_record = record;
  }
  return best;
}

struct Offer {
  std::uint16_t port = 0;
  std::vector<Interface> interfaces;
};

static auto fields_of(Offer& it) { return std::tie(it.port, it.interfaces); }
static auto fields_of(Finding& it) {
  return std::tie(it.has_answered, it.has_failed, it.reason, it.probe_microseconds,
                  it.may_be_outage);
}

namespace {

// A faster link is worth waiting for one lost SYN, which Linux resends after a second.
constexpr std::chrono::milliseconds kLingerForFaster{1500};
constexpr std::chrono::milliseconds kLingerForEqual{100};
// Long enough to tell 1 from 10 Gbit/s. The first burst also opens the congestion window.
constexpr std::size_t kBurstBytes = std::size_t{1} << 20;
constexpr int kBursts = 3;
// After this long without an answer, a fresh connection is quicker than TCP's backoff.
constexpr std::chrono::seconds kStallLimit{2};
constexpr std::chrono::milliseconds kPauseBetweenRounds{250};

std::string list(const std::vector<Interface>& interfaces) {
  std::vector<std::string> items;
  items.reserve(interfaces.size());
  for (const Interface& it : interfaces)
    items.push_back(fmt::format("{} ({})", it.name, it.address));
  return items.empty() ? "only loopback" : fmt::format("{}", fmt::join(items, ", "));
}

// One host's part of the search.
class HostSearch {
 public:
  HostSearch(KeyValueStore& store, Secret secret, const std::vector<std::string>& host_names,
             int host, const AddressSearch& search)
      : store_(&store),
        secret_(std::move(secret)),
        host_names_(&host_names),
        search_(&search),
        host_(host),
        hosts_(static_cast<int>(host_names.size())),
        target_(secret_of(host), search.log) {
    for (int distance = 1; distance < hosts_; distance *= 2) distances_.insert(distance);
    distances_.insert(hosts_ - 1);
  }

  Interface run() {
    while (!offer() || !probe_all()) {
      std::this_thread::sleep_for(kPauseBetweenRounds);
      ++round_;
    }

    // Gloo needs all addresses in one family. IPv6 is used only if some host needs it or gains by
    // it.
    const auto best = best_address(offered_, findings_, AddressFamily::kAny);
    const auto ipv4 = best_address(offered_, findings_, AddressFamily::kIpv4);
    const auto ipv6 = best_address(offered_, findings_, AddressFamily::kIpv6);
    if (all_hosts("ipv4-is-best", ipv4 == best)) return offered_[*ipv4];
    if (all_hosts("ipv6-works", ipv6.has_value())) return offered_[*ipv6];
    agree("ipv4-works",
          ipv4 ? ""
               : fmt::format("{} is reached only by IPv6, and another host only by IPv4",
                             name_of(host_)));
    return offered_[*ipv4];
  }

 private:
  // Publishes this host's addresses, and returns whether every host has one.
  bool offer() {
    offered_ = usable(list_interfaces());
    has_down_interface_ = !usable(list_down_interfaces()).empty();
    if (offered_.empty() && (!has_down_interface_ || patience_.has_passed())) {
      throw UnreachableHost(explain_lack(), {host_});
    }
    store_->put(offer_key(host_), encode_record(Offer{target_.port(), offered_}));
    return all_hosts("offered", !offered_.empty());
  }

  // Returns whether every host was reached.
  bool probe_all() {
    for (const int distance : distances_) probe(distance);
    findings_.clear();
    bool may_pass = has_down_interface_;
    for (const int distance : distances_) {
      findings_.push_back(decode_record<Findings>(get(findings_key(host_, distance))));
      may_pass |= std::ranges::any_of(findings_.back(), &Finding::may_be_outage);
    }
    const bool is_reached = best_address(offered_, findings_, AddressFamily::kAny).has_value();
    if (!is_reached && (!may_pass || patience_.has_passed())) {
      throw UnreachableHost(explain(), failed_probers());
    }
    return all_hosts("reached", is_reached);
  }

  std::vector<Interface> usable(std::vector<Interface> interfaces) const {
    const std::vector<std::string>& names = search_->interface_names;
    std::erase_if(interfaces, [&](const Interface& it) {
      return !names.empty() && std::ranges::find(names, it.name) == names.end();
    });
    return interfaces;
  }

  std::string explain_lack() const {
    const std::vector<std::string>& names = search_->interface_names;
    if (names.empty()) return fmt::format("{} has no network but loopback", name_of(host_));
    return fmt::format(
        "{} has no interface {} that is up and leads to other hosts; it has {}. Add its name to "
        "--network-interfaces or {}, or name none",
        name_of(host_), fmt::join(names, " or "), list(list_interfaces()), variables::kInterfaces);
  }

  void probe(int distance) {
    const int peer = (host_ + distance) % hosts_;
    const auto offer = decode_record<Offer>(get(offer_key(peer)));
    std::vector<Endpoint> endpoints;
    endpoints.reserve(offer.interfaces.size());
    for (const Interface& it : offer.interfaces) {
      endpoints.push_back(Endpoint::resolve(it.address, offer.port).front());
    }
    const WaitLimit wait_limit{Deadline::after(search_->silence_limit), search_->check};
    const std::vector<DialOutcome> outcomes =
        dial_all(endpoints, secret_of(peer), wait_limit, [&](std::size_t answered) {
          const bool is_fastest =
              offer.interfaces[answered].megabits == offer.interfaces[0].megabits;
          return is_fastest ? kLingerForEqual : kLingerForFaster;
        });

    Findings findings;
    std::set<std::string> answering_links;
    for (std::size_t index = 0; index < outcomes.size(); ++index) {
      const DialOutcome& outcome = outcomes[index];
      const bool has_answered = static_cast<bool>(outcome.socket);
      const bool has_failed = outcome.error && outcome.error->kind() != ErrorKind::kInterrupted;
      findings.push_back({.has_answered = has_answered,
                          .has_failed = has_failed,
                          .reason = outcome.reason(),
                          .may_be_outage = has_failed && may_be_outage(*outcome.error)});
      if (has_answered) answering_links.insert(offer.interfaces[index].name);
    }
    // Virtual interfaces report arbitrary speeds, so one host measures the links if there is a
    // choice.
    for (std::size_t index = 0; index < outcomes.size(); ++index) {
      if (distance > 1 || answering_links.size() < 2 || !outcomes[index].socket) continue;
      measure(outcomes[index].socket, findings[index]);
    }
    store_->put(findings_key(peer, distance), encode_record(findings));
  }

  void measure(const Descriptor& socket, Finding& finding) const {
    try {
      keep_probing(socket.get(), kStallLimit);
      const auto check = [&] {
        if (search_->check) search_->check();
        if (unanswered_for(socket.get()) < kStallLimit) return;
        throw Error(ErrorKind::kTransport, "the probe has stalled");
      };
      const WaitLimit wait_limit{Deadline::after(search_->silence_limit), check};
      const Clock::duration time = time_probe(socket, kBurstBytes, kBursts, wait_limit);
      finding.probe_microseconds = std::chrono::ceil<std::chrono::microseconds>(time).count();
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::kTransport) throw;
      // If this lasts, the link's ends disagree on the MTU.
      finding = {.has_failed = true,
                 .reason = "it connects, but carries no large packets",
                 .may_be_outage = true};
    }
  }

  std::vector<int> failed_probers() const {
    std::vector<int> probers;
    for (auto distance = distances_.begin(); const Findings& findings : findings_) {
      const int prober = (host_ + hosts_ - *distance++) % hosts_;
      if (std::ranges::none_of(findings, &Finding::has_answered)) probers.push_back(prober);
    }
    return probers;
  }

  std::string explain() const {
    std::vector<std::string> failures;
    for (std::size_t index = 0; index < offered_.size(); ++index) {
      for (auto distance = distances_.begin(); const Findings& findings : findings_) {
        const int prober = (host_ + hosts_ - *distance++) % hosts_;
        if (!findings[index].has_failed) continue;
        failures.push_back(fmt::format("{}, port {}, from {}: {}", list({offered_[index]}),
                                       target_.port(), name_of(prober), findings[index].reason));
        break;
      }
    }
    return fmt::format(
        "{} has no address that the other hosts reach: {}. Check its links and routes. {}",
        name_of(host_), fmt::join(failures, "; "), kFirewallAdvice);
  }

  std::string vote(std::string_view topic, std::string objection) {
    return store_->vote(fmt::format("address/{}/{}", round_, topic), hosts_, std::move(objection),
                        search_->check);
  }
  bool all_hosts(std::string_view topic, bool holds) {
    return vote(topic, holds ? "" : "no").empty();
  }
  void agree(std::string_view topic, std::string objection) {
    const std::string first = vote(topic, std::move(objection));
    if (!first.empty()) throw Error(ErrorKind::kTransport, first);
  }

  std::string get(const std::string& key) { return store_->get(key, search_->check); }
  std::string offer_key(int host) const { return fmt::format("address/{}/offer/{}", round_, host); }
  std::string findings_key(int host, int distance) const {
    return fmt::format("address/{}/findings/{}/{}", round_, host, distance);
  }
  const std::string& name_of(int host) const { return (*host_names_)[host]; }
  Secret secret_of(int host) const {
    return Secret(secret_.sign(fmt::format("probe host {}", host)));
  }

  KeyValueStore* store_;
  Secret secret_;
  const std::vector<std::string>* host_names_;
  const AddressSearch* search_;
  int host_;
  int hosts_;
  std::set<int> distances_;  // We probe the hosts this far after us in the ring.
  ProbeTarget target_;
  Deadline patience_ = Deadline::after(search_->silence_limit);  // No round starts after this.
  int round_ = 0;
  std::vector<Interface> offered_;
  bool has_down_interface_ = false;
  std::vector<Findings> findings_;  // About our addresses, by prober.
};

}  // namespace

Interface choose_host_address(KeyValueStore& store, const Secret& secret,
                              const std::vector<std::string>& host_names, int host,
                              const AddressSearch& search) {
  return HostSearch(store, secret, host_names, host, search).run();
}

}  // namespace hvd
