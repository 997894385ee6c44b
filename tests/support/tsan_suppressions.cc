// What ThreadSanitizer must not report. It lives in the test programs, so they run by hand too.

// Debian's libgloo is not instrumented, so the atomics that order its own accesses are invisible.
extern "C" __attribute__((visibility("default"))) const char* __tsan_default_suppressions() {
  return "race:libgloo.so\n";
}
