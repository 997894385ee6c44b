#include "launcher/agent/binding.h"

#include <hwloc.h>

#include <algorithm>
#include <cstdlib>
#include <map>

#include "common/cores.h"
#include "common/error.h"
#include "common/scope_exit.h"

namespace hvd::launcher {
namespace {

template <typename Item>
std::vector<Item> flatten(const std::vector<std::vector<Item>>& groups) {
  std::vector<Item> items;
  for (const auto& group : groups) items.insert(items.end(), group.begin(), group.end());
  return items;
}

// Part `index` of `parts` nearly equal parts. With too few items, neighbouring parts share an item.
template <typename Item>
std::vector<Item> part_of(const std::vector<Item>& items, std::size_t index, std::size_t parts) {
  const std::size_t begin = index * items.size() / parts;
  const std::size_t end = std::max(begin + 1, (index + 1) * items.size() / parts);
  return {items.begin() + begin, items.begin() + end};
}

std::vector<Cpus> divide_cores(const Cores& cores, std::size_t ranks) {
  std::vector<Cpus> shares;
  shares.reserve(ranks);
  for (std::size_t rank = 0; rank < ranks; ++rank) {
    shares.push_back(ranks <= cores.size() ? flatten(part_of(cores, rank, ranks))
                                           : part_of(flatten(cores), rank, ranks));
  }
  return shares;
}

// The mask may cover nodes unevenly, so each rank goes to the node where it gets the most cores.
std::vector<Cpus> divide_nodes(const Machine& machine, std::size_t ranks) {
  std::vector<std::size_t> ranks_on_node(machine.size());
  for (std::size_t rank = 0; rank < ranks; ++rank) {
    std::size_t best = 0;
    for (std::size_t node = 1; node < machine.size(); ++node) {
      if (machine[node].size() * (ranks_on_node[best] + 1) >
          machine[best].size() * (ranks_on_node[node] + 1)) {
        best = node;
      }
    }
    ++ranks_on_node[best];
  }
  std::vector<std::vector<Cpus>> by_node;
  by_node.reserve(machine.size());
  for (std::size_t node = 0; node < machine.size(); ++node) {
    by_node.push_back(divide_cores(machine[node], ranks_on_node[node]));
  }
  return flatten(by_node);
}

}  // namespace

Machine read_topology() {
  // hwloc's plug-ins look for displays and GPUs, and load slowly. setenv is safe: the agent has one
  // thread.
  ::setenv("HWLOC_PLUGINS_PATH", "", /*replace=*/0);  // NOLINT(concurrency-mt-unsafe)
  hwloc_topology_t topology = nullptr;
  if (::hwloc_topology_init(&topology) != 0) throw system_error("start hwloc");
  const ScopeExit release([topology] { ::hwloc_topology_destroy(topology); });
  if (::hwloc_topology_load(topology) != 0) throw system_error("read the layout of the CPUs");

  const Cpus mask = allowed_cpus();
  std::map<int, std::map<unsigned, Cpus>> by_node_and_core;
  for (hwloc_obj_t cpu = nullptr;
       (cpu = ::hwloc_get_next_obj_by_type(topology, HWLOC_OBJ_PU, cpu)) != nullptr;) {
    const int number = static_cast<int>(cpu->os_index);
    if (!std::ranges::binary_search(mask, number)) continue;
    const hwloc_obj* core = ::hwloc_get_ancestor_obj_by_type(topology, HWLOC_OBJ_CORE, cpu);
    const unsigned core_index = (core != nullptr ? core : cpu)->logical_index;
    by_node_and_core[::hwloc_bitmap_first(cpu->nodeset)][core_index].push_back(number);
  }
  Machine machine;
  for (const auto& [node, cores] : by_node_and_core) {
    Cores& found = machine.emplace_back();
    for (const auto& [core, cpus] : cores) found.push_back(cpus);
  }
  if (machine.empty()) {
    throw Error(ErrorKind::kSystem, "hwloc finds none of the allowed CPUs; try --bind-to none");
  }
  return machine;
}

std::vector<Cpus> divide_machine(const Machine& machine, Binding binding, int rank_count) {
  if (binding == Binding::kNone) return std::vector<Cpus>(rank_count);
  return binding == Binding::kNuma ? divide_nodes(machine, rank_count)
                                   : divide_cores(flatten(machine), rank_count);
}

}  // namespace hvd::launcher
