#include "runtime/api/requests.h"

#include <fmt/core.h>

#include <cstring>
#include <string_view>
#include <utility>

namespace hvd {
namespace {

// These two limits keep the pool to a few MiB.
constexpr std::size_t kMostSpareRequests = 4096;
constexpr std::size_t kLongestEncoding = 256;
// With this many spare requests, a new name takes over that of another. So the pool stays small if
// names never repeat.
constexpr std::size_t kEnoughSpareRequests = 512;

}  // namespace

RequestPointer RequestPool::take(const char* given) {
  const std::string_view name =
      given == nullptr ? "" : std::string_view(given, ::strnlen(given, kLongestEncoding));
  if (buckets_.empty()) buckets_.resize(kMostSpareRequests);
  const std::size_t bucket =
      name.empty() ? 0 : std::hash<std::string_view>()(name) % kMostSpareRequests;
  // Without a request of this name, the last of the list is used.
  RequestPointer* link = &buckets_[bucket];
  while (*link && (*link)->next_spare && (*link)->operation.description.name != name) {
    link = &(*link)->next_spare;
  }
  while (!*link && size_ >= kEnoughSpareRequests) {
    link = &buckets_[next_victim_++ % kMostSpareRequests];
  }
  RequestPointer request = std::move(*link);
  if (request) {
    *link = std::move(request->next_spare);
    --size_;
  } else {
    request = std::make_shared<CallerRequest>();
  }
  request->bucket = bucket;
  return request;
}

void RequestPool::give_back(RequestPointer request) {
  const Operation& operation = request->operation;
  const bool is_ordinary =
      !operation.gpu && operation.buffers.size() <= 1 && operation.send_rows.empty() &&
      operation.encoded.size() <= kLongestEncoding && !is_pairwise(operation.description.kind);
  if (!is_ordinary || size_ == kMostSpareRequests || buckets_.empty()) return;
  RequestPointer& first = buckets_[request->bucket];
  request->next_spare = std::move(first);
  first = std::move(request);
  ++size_;
}

// One by one, since destroying a long list at once would recurse.
void RequestPool::clear() {
  for (RequestPointer& first : buckets_) {
    while (first) first = std::exchange(first->next_spare, nullptr);
  }
  size_ = 0;
}

hvd_request RequestTable::add(RequestPointer request) {
  if (2 * size_ >= entries_.size()) {
    std::vector<RequestPointer> former(2 * entries_.size());
    former.swap(entries_);
    for (RequestPointer& each : former) {
      if (each) entries_[index_of(each->id)].swap(each);
    }
  }
  do {
    ++last_id_;
  } while (entries_[index_of(last_id_)]);
  request->id = last_id_;
  entries_[index_of(last_id_)] = std::move(request);
  ++size_;
  return last_id_;
}

bool RequestTable::contains(hvd_request id) const {
  const RequestPointer& entry = entries_[index_of(id)];
  return entry && entry->id == id;
}

const RequestPointer& RequestTable::at(hvd_request id) const {
  if (contains(id)) return entries_[index_of(id)];
  throw Error(ErrorKind::kInvalidArgument,
              fmt::format("request {} is stale: it was waited for, or ended by a shutdown, or "
                          "never started in this process",
                          id));
}

RequestPointer RequestTable::remove(hvd_request id) {
  if (!contains(id)) return nullptr;
  --size_;
  return std::move(entries_[index_of(id)]);
}

void RequestTable::clear() {
  for (RequestPointer& entry : entries_) entry.reset();
  size_ = 0;
}

}  // namespace hvd
