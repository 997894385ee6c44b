// The key-value store of one generation, without I/O. A reader waits until its key appears.
#pragma once

#include <functional>
#include <string>
#include <unordered_map>
#include <vector>

#include "rendezvous/messages.h"

namespace hvd {

class Store {
 public:
  using Reply = std::function<void(int rank, const Value& value)>;

  explicit Store(Reply reply) : reply_(std::move(reply)) {}

  void put(const Put& request);
  void get(int rank, const Get& request);
  void vote(int rank, const Vote& request);

 private:
  struct Entry {
    bool present = false;
    int votes = 0;
    std::string value;
    std::vector<int> readers;
  };

  void publish(const std::string& key, Entry& entry);

  Reply reply_;
  std::unordered_map<std::string, Entry> entries_;
};

}  // namespace hvd
