#include "launcher/plan/slots.h"

#include <algorithm>

namespace hvd::launcher {

void give_each(std::vector<Host>& hosts, int slots) {
  for (Host& host : hosts) host.slots = slots;
}

void share_evenly(std::vector<Host>& hosts, int total) {
  const int count = static_cast<int>(hosts.size());
  for (int index = 0; index < count; ++index) {
    hosts[index].slots = (total / count) + (index < total % count ? 1 : 0);
  }
}

void stretch_to(std::vector<Host>& hosts, int total) {
  const std::int64_t before = total_slots(hosts);
  if (before == 0 || before >= total) return;
  for (Host& host : hosts) host.slots = static_cast<int>(std::int64_t{total} * host.slots / before);
  const std::int64_t left_over = total - total_slots(hosts);
  for (std::int64_t index = 0; index < left_over; ++index) ++hosts[index].slots;
}

int count_devices(const Environment& environment, std::string_view variable) {
  // CUDA stops at the first item that is no device, so -1 and NoDevFiles both mean none.
  const auto is_device = [](const std::string& item) {
    return parse_integer(item).value_or(-1) >= 0 || item.starts_with("GPU-") ||
           item.starts_with("MIG-");
  };
  const std::vector<std::string> items = split_list(environment.text(variable).value_or(""));
  return static_cast<int>(std::ranges::find_if_not(items, is_device) - items.begin());
}

}  // namespace hvd::launcher
