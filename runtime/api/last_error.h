// Each thread's latest error message. Unlike a thread_local std::string, this works in exit
// handlers too.
#pragma once

namespace hvd {

void set_last_error(const char* message) noexcept;
const char* last_error() noexcept;

}  // namespace hvd
