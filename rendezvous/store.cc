#include "rendezvous/store.h"

#include <utility>

namespace hvd {

void Store::put(const Put& request) {
  Entry& entry = entries_[request.key];
  entry.value = request.value;
  publish(request.key, entry);
}

void Store::get(int rank, const Get& request) {
  Entry& entry = entries_[request.key];
  entry.readers.push_back(rank);
  if (entry.present) publish(request.key, entry);
}

void Store::vote(int rank, const Vote& request) {
  Entry& entry = entries_[request.key];
  entry.readers.push_back(rank);
  if (entry.value.empty()) entry.value = request.objection;
  if (++entry.votes == request.quorum) publish(request.key, entry);
}

void Store::publish(const std::string& key, Entry& entry) {
  entry.present = true;
  const Value value{key, entry.value};
  for (const int rank : std::exchange(entry.readers, {})) reply_(rank, value);
}

}  // namespace hvd
