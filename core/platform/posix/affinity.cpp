// The CPUs that the process was given. With OMP_PROC_BIND or its kin, an OpenMP runtime binds the
// main thread to the first of its "places", and only the runtime then still knows the others.
#include "platform/cpus.h"

#ifdef __linux__
#include <link.h>
#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <set>
#include <string>

#include "platform/libraries.h"

namespace tilemul {
namespace {

bool is_binding_asked_for() {
  const auto names = {"OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY"};
  return std::any_of(names.begin(), names.end(), [](auto name) { return std::getenv(name); });
}

// Wheels bring their own copies, under names such as libgomp-a34b3233.so.1.
std::vector<std::string> loaded_runtimes() {
  std::vector<std::string> paths;
  const auto note = [](dl_phdr_info* library, std::size_t, void* found) {
    for (const char* name : {"libgomp", "libomp", "libiomp"}) {
      if (std::strstr(library->dlpi_name, name))
        static_cast<std::vector<std::string>*>(found)->push_back(library->dlpi_name);
    }
    return 0;
  };
  dl_iterate_phdr(note, &paths);
  return paths;
}

std::vector<CpuList> places_of(const std::string& runtime) {
  std::vector<CpuList> places;
  const auto count = find_loaded_function<int()>(runtime, "omp_get_num_places");
  const auto size = find_loaded_function<int(int)>(runtime, "omp_get_place_num_procs");
  const auto list = find_loaded_function<void(int, int*)>(runtime, "omp_get_place_proc_ids");
  for (int i = 0; count && size && list && i < count(); ++i) {
    CpuList& place = places.emplace_back(size(i));
    list(i, place.data());
    std::sort(place.begin(), place.end());
  }
  return places;
}

}  // namespace

CpuList process_cpus() {
  CpuList cpus;
  cpu_set_t mask;  // the main thread's: any other may have been pinned by the program
  if (sched_getaffinity(getpid(), sizeof mask, &mask) != 0) return cpus;
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (CPU_ISSET(cpu, &mask)) cpus.push_back(cpu);
  }
  // Ask only when needed: asking starts a runtime that is still idle, which then binds this thread.
  if (!is_binding_asked_for() || long(cpus.size()) >= sysconf(_SC_NPROCESSORS_CONF)) return cpus;
  std::set<int> all(cpus.begin(), cpus.end());
  for (const std::string& runtime : loaded_runtimes()) {
    const std::vector<CpuList> places = places_of(runtime);
    if (std::find(places.begin(), places.end(), cpus) == places.end()) continue;
    for (const CpuList& place : places) all.insert(place.begin(), place.end());
  }
  return {all.begin(), all.end()};
}

}  // namespace tilemul
#else
tilemul::CpuList tilemul::process_cpus() { return {}; }
#endif
