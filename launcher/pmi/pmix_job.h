// Describes an MPI world, and one host's part of it, in PMIx's data structures.
#pragma once

#include <pmix_common.h>

#include <cstdint>
#include <list>
#include <string>
#include <vector>

#include "launcher/plan/layout.h"
#include "launcher/plan/mpi_world.h"

namespace hvd::launcher {

// An array of pmix_info_t that owns the data that they point to. PMIx's own macros for this would
// require linking the library.
class PmixInfos {
 public:
  PmixInfos() = default;
  PmixInfos(PmixInfos&&) = default;
  PmixInfos(const PmixInfos&) = delete;

  void add_flag(const char* key, bool value);
  void add_short(const char* key, int value);
  void add_number(const char* key, int value);
  void add_rank(const char* key, int value);
  void add_text(const char* key, std::string value);
  void add_array(const char* key, PmixInfos items);

  pmix_info_t* data() { return infos_.data(); }
  std::size_t size() const { return infos_.size(); }

 private:
  pmix_value_t& add(const char* key, pmix_data_type_t type);

  std::vector<pmix_info_t> infos_;
  std::list<std::string> texts_;
  std::list<PmixInfos> items_;
  std::list<pmix_data_array_t> arrays_;
};

// `directory` is for the files of Open MPI's session.
PmixInfos describe_to_pmix(const MpiWorld& world, const HostLayout& host,
                           const std::string& directory);

}  // namespace hvd::launcher
