#include "launcher/pmi/pmix_job.h"

#include <fmt/format.h>

#include <string_view>
#include <utility>

namespace hvd::launcher {

pmix_value_t& PmixInfos::add(const char* key, pmix_data_type_t type) {
  pmix_info_t& info = infos_.emplace_back();
  std::string_view(key).copy(info.key, PMIX_MAX_KEYLEN);
  info.value.type = type;
  return info.value;
}

void PmixInfos::add_flag(const char* key, bool value) { add(key, PMIX_BOOL).data.flag = value; }

void PmixInfos::add_short(const char* key, int value) {
  add(key, PMIX_UINT16).data.uint16 = static_cast<std::uint16_t>(value);
}

void PmixInfos::add_number(const char* key, int value) {
  add(key, PMIX_UINT32).data.uint32 = static_cast<std::uint32_t>(value);
}

void PmixInfos::add_rank(const char* key, int value) {
  add(key, PMIX_PROC_RANK).data.rank = static_cast<pmix_rank_t>(value);
}

void PmixInfos::add_text(const char* key, std::string value) {
  add(key, PMIX_STRING).data.string = texts_.emplace_back(std::move(value)).data();
}

void PmixInfos::add_array(const char* key, PmixInfos items) {
  PmixInfos& kept = items_.emplace_back(std::move(items));
  arrays_.push_back({.type = PMIX_INFO, .size = kept.size(), .array = kept.data()});
  add(key, PMIX_DATA_ARRAY).data.darray = &arrays_.back();
}

PmixInfos describe_to_pmix(const MpiWorld& world, const HostLayout& host,
                           const std::string& directory) {
  PmixInfos job;
  for (const char* key : {PMIX_UNIV_SIZE, PMIX_JOB_SIZE, PMIX_MAX_PROCS}) {
    job.add_number(key, world.size());
  }
  job.add_number(PMIX_NUM_NODES, static_cast<int>(world.hosts.size()));
  job.add_number(PMIX_JOB_NUM_APPS, 1);
  job.add_number(PMIX_APPNUM, 0);
  job.add_text(PMIX_TMPDIR, directory);
  job.add_text(PMIX_NSDIR, directory + "/session");
  job.add_flag(PMIX_TDIR_RMCLEAN, true);

  std::vector<int> neighbours;
  neighbours.reserve(host.ranks.size());
  for (const Placement& place : host.ranks) neighbours.push_back(place.rank);
  job.add_text(PMIX_LOCAL_PEERS, fmt::format("{}", fmt::join(neighbours, ",")));
  job.add_number(PMIX_LOCAL_SIZE, static_cast<int>(neighbours.size()));
  job.add_rank(PMIX_LOCALLDR, neighbours.front());

  int rank = 0;
  for (int node = 0; const MpiWorld::Host& each : world.hosts) {
    for (int local_rank = 0; local_rank < each.size; ++local_rank, ++rank) {
      PmixInfos process;
      process.add_rank(PMIX_RANK, rank);
      process.add_rank(PMIX_GLOBAL_RANK, rank);
      process.add_rank(PMIX_APP_RANK, rank);
      process.add_number(PMIX_APPNUM, 0);
      process.add_short(PMIX_LOCAL_RANK, local_rank);
      process.add_short(PMIX_NODE_RANK, local_rank);
      process.add_number(PMIX_NODEID, node);
      process.add_text(PMIX_HOSTNAME, each.name);
      job.add_array(PMIX_PROC_DATA, std::move(process));
    }
    ++node;
  }
  return job;
}

}  // namespace hvd::launcher
