#include "rendezvous/network/address_ranking.h"

#include <algorithm>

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
                                        const std::vector<Findings>& by_prober, Family family) {
  std::optional<std::size_t> best;
  Record best_record;
  for (std::size_t index = 0; index < offered.size(); ++index) {
    if (family != Family::kAny && offered[index].is_ipv6() != (family == Family::kIpv6)) continue;
    const Record record = record_of(index, by_prober);
    if (record.has_failed || !record.beats(best_record)) continue;
    best = index;
    best_record = record;
  }
  return best;
}

}  // namespace hvd
