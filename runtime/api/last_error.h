// Each thread's latest message. It works in exit handlers too, unlike a thread_local string.
#pragma once

namespace hvd {

void set_last_error(const char* message) noexcept;
const char* last_error() noexcept;

}  // namespace hvd
