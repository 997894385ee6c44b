// Helpers that assign slots to hosts.
#pragma once

#include <string_view>
#include <vector>

#include "common/environment.h"
#include "launcher/plan/hosts.h"

namespace hvd::launcher {

void give_each(std::vector<Host>& hosts, int slots);

// The first hosts get what is left over.
void share_evenly(std::vector<Host>& hosts, int total);

// Scales the slots up until there are `total`. Does nothing if there are enough.
void stretch_to(std::vector<Host>& hosts, int total);

// How many GPUs a variable such as CUDA_VISIBLE_DEVICES lists.
int count_devices(const Environment& environment, std::string_view variable);

}  // namespace hvd::launcher
