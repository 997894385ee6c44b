// Finds, by trying them, the address at which each host of a job is best reached by the others.
//
// Each host offers its addresses, and a logarithmic number of other hosts dial them all. The
// listener's secret is its own, so an address that leads elsewhere, as docker0's does, fails. If an
// outage may be why a host is not reached, all hosts search again, until the silence limit.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "common/error.h"
#include "common/log.h"
#include "net/interfaces.h"
#include "net/secret.h"

namespace hvd {

// The result of one host dialling one address.
struct Finding {
  bool has_answered = false;
  bool has_failed = false;  // Neither is set if the host did not wait for the outcome.
  std::string reason;
  std::uint64_t probe_microseconds = 0;  // 0 if it was not measured.
  bool may_be_outage = false;            // The failure may pass.
};
using Findings = std::vector<Finding>;  // One for each address.

enum class AddressFamily : std::uint8_t { kAny, kIpv4, kIpv6 };

// The index of the best address in `offered`, which is sorted by reported speed. Nothing if every
// address of the family has failed for some host.
std::optional<std::size_t> best_address(const std::vector<Interface>& offered,
                                        const std::vector<Findings>& by_prober,
                                        AddressFamily family);

// The job's key-value store, through which the hosts exchange their offers and findings.
class KeyValueStore {
 public:
  virtual ~KeyValueStore() = default;

  virtual void put(std::string key, std::string value) = 0;
  // These two block until the key exists. They throw when the job fails, or when `check` throws.
  virtual std::string get(const std::string& key, const std::function<void()>& check) = 0;
  // Returns the first objection among `quorum` voters, or nothing if there was none.
  virtual std::string vote(const std::string& key, int quorum, std::string objection,
                           const std::function<void()>& check) = 0;
};

struct AddressSearch {
  std::vector<std::string> interface_names;  // If not empty, the only interfaces to use.
  std::chrono::seconds silence_limit{30};
  std::function<void()> check;
  Log log;
};

// Says what was tried, and lists the hosts to suspect.
struct UnreachableHost : Error {
  UnreachableHost(const std::string& reason, std::vector<int> suspects)
      : Error(ErrorKind::kTransport, reason), hosts(std::move(suspects)) {}

  std::vector<int> hosts;
};

// One process on each host calls this. `host` is its index in `host_names`. A host that cannot be
// reached throws UnreachableHost; the others wait until the store fails.
Interface choose_host_address(KeyValueStore& store, const Secret& secret,
                              const std::vector<std::string>& host_names, int host,
                              const AddressSearch& search);

}  // namespace hvd
