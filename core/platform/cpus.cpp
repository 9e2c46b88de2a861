#include "platform/cpus.h"

#include <algorithm>
#include <cctype>
#include <cstdlib>
#include <thread>

namespace tilemul {

int threads_in_variable(const char* name) {
  const char* const text = std::getenv(name);
  if (!text) return 0;
  char* end;
  const long threads = std::strtol(text, &end, 10);
  while (std::isspace(static_cast<unsigned char>(*end))) ++end;
  const bool is_whole = *end == '\0' || *end == ',';  // OpenMP lists a count for each level
  return is_whole && threads >= 1 && threads <= kMaxThreads ? static_cast<int>(threads) : 0;
}

int default_threads() {
  for (const char* name : {"TILEMUL_NUM_THREADS", "OMP_NUM_THREADS"}) {
    if (const int threads = threads_in_variable(name)) return threads;
  }
  int cpus = static_cast<int>(process_cpus().size());
  if (cpus == 0) cpus = static_cast<int>(std::thread::hardware_concurrency());
  if (const int quota = cpu_quota()) cpus = std::min(cpus, quota);
  return std::clamp(cpus, 1, kMaxThreads);
}

}  // namespace tilemul
