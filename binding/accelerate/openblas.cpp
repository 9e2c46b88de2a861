#include "openblas.h"

#include <dlfcn.h>
#include <nanobind/stl/string.h>

#include <algorithm>
#include <climits>
#include <filesystem>
#include <fstream>
#include <thread>

#include "numpy_api.h"

namespace tilemul {
namespace {

using namespace nb::literals;

int (*blas_thread_count)() = nullptr;

bool all_others_sleep() {
  std::error_code error;
  int awake = 0;
  for (const auto& task : std::filesystem::directory_iterator("/proc/self/task", error)) {
    std::string line;
    std::getline(std::ifstream(task.path() / "stat"), line);
    awake += !line.empty() && line.compare(line.rfind(')') + 1, 2, " S") != 0;
  }
  return !error && awake == 1;
}

// Stopping its threads in the middle of a call would hang that call. We hold the GIL, so no thread
// of Python's starts one; and while one is under way, some thread is awake.
bool is_blas_idle() {
  if (!PyThreadState_Next(PyInterpreterState_ThreadHead(PyInterpreterState_Get()))) return true;
  for (int wait = 0; wait < 30; ++wait) {  // its idle threads spin for a tenth of a second
    if (all_others_sleep() && all_others_sleep()) return true;
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
  return false;
}

// Makes it read its environment again, which it heeds only as it starts its threads. The
// build in NumPy 2.5 exports neither function.
bool restart_openblas(const std::string& path) {
  void* const library = dlopen(path.c_str(), RTLD_LAZY | RTLD_NOLOAD);
  if (!library) return false;
  const auto read = reinterpret_cast<void (*)()>(dlsym(library, "openblas_read_env"));
  const auto stop = reinterpret_cast<int (*)()>(dlsym(library, "blas_thread_shutdown_"));
  const bool restarts = read && stop && is_blas_idle();
  if (restarts) read(), stop();  // its next call starts them, as after a fork
  dlclose(library);
  return restarts;
}

// The search goes on into the libraries that this one links.
void heed_blas_threads(const std::string& path) {
  void* const library = dlopen(path.c_str(), RTLD_LAZY | RTLD_NOLOAD);
  if (!library) return;
  for (const std::string prefix : {"", "scipy_"}) {
    for (const char* suffix : {"", "64_", "_64"}) {
      if (void* const found =
              dlsym(library, (prefix + "openblas_get_num_threads" + suffix).c_str()))
        blas_thread_count = reinterpret_cast<int (*)()>(found);
    }
  }
}

}  // namespace

int blas_threads() { return blas_thread_count ? std::max(blas_thread_count(), 1) : INT_MAX; }

void bind_openblas(nb::module_& module) {
  module.def("heed_blas_threads", heed_blas_threads, "path"_a);
  module.def("restart_openblas", restart_openblas, "path"_a);
}

}  // namespace tilemul
