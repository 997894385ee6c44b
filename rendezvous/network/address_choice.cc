#include "rendezvous/network/address_choice.h"

#include <fmt/format.h>

#include <algorithm>
#include <optional>
#include <set>

#include "common/record.h"
#include "common/variables.h"
#include "rendezvous/network/address_ranking.h"
#include "rendezvous/network/link_probe.h"
#include "rendezvous/network/parallel_dial.h"

namespace hvd {

struct Offer {
  std::uint16_t port = 0;
  std::vector<Interface> interfaces;
};

static auto fields_of(Interface& it) { return std::tie(it.name, it.address, it.megabits); }
static auto fields_of(Offer& it) { return std::tie(it.port, it.interfaces); }
static auto fields_of(Finding& it) {
  return std::tie(it.has_answered, it.has_failed, it.reason, it.probe_microseconds);
}

namespace {

// A faster link is worth waiting for one lost SYN, which Linux resends after a second.
constexpr std::chrono::milliseconds kLingerForFaster{1500};
constexpr std::chrono::milliseconds kLingerForEqual{100};
// Long enough to tell 1 from 10 Gbit/s. The first burst also opens the congestion window.
constexpr std::size_t kBurstBytes = std::size_t{1} << 20;
constexpr int kBursts = 3;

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
  HostSearch(Session& session, const AddressSearch& search, int host)
      : session_(&session),
        search_(&search),
        host_(host),
        hosts_(static_cast<int>(session.welcome().host_names.size())),
        target_(secret_of(host), search.log) {
    for (int distance = 1; distance < hosts_; distance *= 2) distances_.insert(distance);
    distances_.insert(hosts_ - 1);
  }

  Interface run() {
    if (const std::string lack = make_offer(); !lack.empty()) give_up(lack, {host_});
    vote("offered", "");
    for (const int distance : distances_) probe(distance);
    std::vector<Findings> findings;
    findings.reserve(distances_.size());
    for (const int distance : distances_) {
      findings.push_back(decode_record<Findings>(get(findings_key(host_, distance))));
    }
    const auto best = best_address(offered_, findings, Family::kAny);
    if (!best) give_up(explain(findings), thwarted_probers(findings));
    vote("reached", "");

    // Gloo needs all addresses in one family. IPv6 is used only if some host needs it or gains by
    // it.
    const auto ipv4 = best_address(offered_, findings, Family::kIpv4);
    const auto ipv6 = best_address(offered_, findings, Family::kIpv6);
    if (all_hosts("ipv4-is-best", ipv4 == best)) return offered_[*ipv4];
    if (all_hosts("ipv6-works", ipv6.has_value())) return offered_[*ipv6];
    agree("ipv4-works",
          ipv4 ? ""
               : fmt::format("{} is reached only by IPv6, and another host only by IPv4",
                             name_of(host_)));
    return offered_[*ipv4];
  }

 private:
  // Publishes this host's addresses. If there are none, returns the reason.
  std::string make_offer() {
    const std::vector<Interface> all = list_interfaces();
    const std::vector<std::string>& names = search_->interface_names;
    std::copy_if(all.begin(), all.end(), std::back_inserter(offered_), [&](const Interface& it) {
      return names.empty() || std::find(names.begin(), names.end(), it.name) != names.end();
    });
    session_->put(offer_key(host_), encode_record(Offer{target_.port(), offered_}));
    if (!offered_.empty()) return "";
    if (names.empty()) return fmt::format("{} has no network but loopback", name_of(host_));
    return fmt::format(
        "{} has no interface {} that is up and leads to other hosts; it has {}. Add its name to "
        "--network-interfaces or {}, or name none",
        name_of(host_), fmt::join(names, " or "), list(all), variables::kInterfaces);
  }

  void probe(int distance) {
    const int peer = (host_ + distance) % hosts_;
    const auto offer = decode_record<Offer>(get(offer_key(peer)));
    std::vector<Endpoint> endpoints;
    endpoints.reserve(offer.interfaces.size());
    for (const Interface& it : offer.interfaces) {
      endpoints.push_back(Endpoint::resolve(it.address, offer.port).front());
    }
    const Patience patience{Deadline::after(search_->silence_limit), search_->check};
    const std::vector<DialOutcome> outcomes =
        dial_all(endpoints, secret_of(peer), patience, [&](std::size_t answered) {
          const bool is_fastest =
              offer.interfaces[answered].megabits == offer.interfaces[0].megabits;
          return is_fastest ? kLingerForEqual : kLingerForFaster;
        });

    Findings findings;
    std::set<std::string> answering_links;
    for (std::size_t index = 0; index < outcomes.size(); ++index) {
      const DialOutcome& outcome = outcomes[index];
      const bool has_answered = static_cast<bool>(outcome.socket);
      findings.push_back({has_answered, !has_answered && !outcome.was_cut_short, outcome.reason});
      if (has_answered) answering_links.insert(offer.interfaces[index].name);
    }
    // Virtual interfaces report arbitrary speeds, so one host measures the links if there is a
    // choice.
    for (std::size_t index = 0; index < outcomes.size(); ++index) {
      if (distance > 1 || answering_links.size() < 2 || !outcomes[index].socket) continue;
      measure(outcomes[index].socket, findings[index]);
    }
    session_->put(findings_key(peer, distance), encode_record(findings));
  }

  void measure(const Descriptor& socket, Finding& finding) const {
    try {
      const Patience patience{Deadline::after(search_->silence_limit), search_->check};
      const Clock::duration time = time_probe(socket, kBurstBytes, kBursts, patience);
      finding.probe_microseconds = std::chrono::ceil<std::chrono::microseconds>(time).count();
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::kTransport) throw;
      // This happens on a link whose ends disagree on the MTU.
      finding = {.has_failed = true, .reason = "it connects, but carries no large packets"};
    }
  }

  // Not by a vote: the failure must come from this host, and not from whichever hears of it first.
  [[noreturn]] void give_up(const std::string& reason, const std::vector<int>& hosts) {
    const std::vector<int>& host_of_rank = session_->welcome().host_of_rank;
    for (const int host : hosts) {
      session_->note_no_connection(
          static_cast<int>(std::ranges::find(host_of_rank, host) - host_of_rank.begin()));
    }
    throw Error(ErrorKind::kTransport, reason);
  }

  std::vector<int> thwarted_probers(const std::vector<Findings>& by_prober) const {
    std::vector<int> probers;
    for (auto distance = distances_.begin(); const Findings& findings : by_prober) {
      const int prober = (host_ + hosts_ - *distance++) % hosts_;
      if (std::ranges::none_of(findings, &Finding::has_answered)) probers.push_back(prober);
    }
    return probers;
  }

  std::string explain(const std::vector<Findings>& by_prober) const {
    std::vector<std::string> failures;
    for (std::size_t index = 0; index < offered_.size(); ++index) {
      for (auto distance = distances_.begin(); const Findings& findings : by_prober) {
        const int prober = (host_ + hosts_ - *distance++) % hosts_;
        if (!findings[index].has_failed) continue;
        failures.push_back(fmt::format("{} from {}: {}", list({offered_[index]}), name_of(prober),
                                       findings[index].reason));
        break;
      }
    }
    return fmt::format(
        "{} has no address that the other hosts reach: {}. Check its routes, and that no firewall "
        "blocks TCP ports between the hosts",
        name_of(host_), fmt::join(failures, "; "));
  }

  std::string vote(std::string_view topic, std::string objection) {
    return session_->vote(fmt::format("address/{}", topic), hosts_, std::move(objection),
                          search_->check);
  }
  bool all_hosts(std::string_view topic, bool holds) {
    return vote(topic, holds ? "" : "no").empty();
  }
  void agree(std::string_view topic, std::string objection) {
    const std::string first = vote(topic, std::move(objection));
    if (!first.empty()) throw Error(ErrorKind::kTransport, first);
  }

  std::string get(const std::string& key) { return session_->get(key, search_->check); }
  static std::string offer_key(int host) { return fmt::format("address/offer/{}", host); }
  static std::string findings_key(int host, int distance) {
    return fmt::format("address/findings/{}/{}", host, distance);
  }
  const std::string& name_of(int host) const { return session_->welcome().host_names[host]; }
  Secret secret_of(int host) const {
    return Secret(session_->secret().sign(fmt::format("probe host {}", host)));
  }

  Session* session_;
  const AddressSearch* search_;
  int host_;
  int hosts_;
  std::set<int> distances_;  // We probe the hosts this far after us in the ring.
  ProbeTarget target_;
  std::vector<Interface> offered_;
};

}  // namespace

Interface choose_address(Session& session, const AddressSearch& search) {
  const std::vector<int>& hosts = session.welcome().host_of_rank;
  const std::string& own_address = session.local_address();
  // If all hosts reach the server by loopback, they are names for one machine.
  if (session.welcome().host_names.size() == 1 ||
      session
          .vote("address/loopback", static_cast<int>(hosts.size()),
                is_loopback(own_address) ? "" : "no", search.check)
          .empty()) {
    return {.name = is_loopback(own_address) ? "lo" : "", .address = own_address};
  }

  const int host = hosts[search.rank];
  const std::string key = fmt::format("address/chosen/{}", host);
  if (std::find(hosts.begin(), hosts.end(), host) == hosts.begin() + search.rank) {
    try {
      session.put(key, encode_record(HostSearch(session, search, host).run()));
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::kTransport) throw;
      // The server passes the failure to every rank, which ends the wait below.
      session.report_failure(fmt::format("cannot connect the hosts: {}", error.what()));
    }
  }
  return decode_record<Interface>(session.get(key, search.check));
}

}  // namespace hvd
