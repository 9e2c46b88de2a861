// The thread limit of NumPy's BLAS. A program that has set one means to limit its products.
#include <nanobind/stl/string.h>

#include <climits>

#include "numpy_call.h"
#include "platform/libraries.h"

namespace tilemul {
namespace {

using namespace nb::literals;

// FlexiBLAS comes first, as it stands in front of any of the others.
constexpr const char* kCounters[] = {
    "flexiblas_get_num_threads",         "bli_thread_get_num_threads",
    "openblas_get_num_threads",          "openblas_get_num_threads64_",
    "openblas_get_num_threads_64",       "scipy_openblas_get_num_threads",
    "scipy_openblas_get_num_threads64_", "scipy_openblas_get_num_threads_64"};
constexpr int kMklBlasDomain = 1;

int (*count_threads)() = nullptr;
int (*count_in_mkl_domain)(int) = nullptr;  // also obeys MKL_DOMAIN_NUM_THREADS

// Finds the BLAS that this loaded library links.
void follow_blas_threads(const std::string& path) {
  count_threads = nullptr;
  for (const char* name : kCounters) {
    if (!count_threads) count_threads = find_loaded_function<int()>(path, name);
  }
  count_in_mkl_domain = find_loaded_function<int(int)>(path, "MKL_Domain_Get_Max_Threads");
}

// Makes OpenBLAS read its environment again, which takes effect only as it starts its threads. The
// build in NumPy 2.5 exports none of these functions.
bool restart_openblas(const std::string& path) {
  const auto read = find_loaded_function<void()>(path, "openblas_read_env");
  const auto stop = find_loaded_function<int()>(path, "blas_thread_shutdown_");
  const auto start = find_loaded_function<int()>(path, "blas_thread_init");
  // Stopping its threads would hang a call that is under way, and any other thread may be in one.
  // Unlike their frames, their exceptions also list the threads that run no Python code.
  const bool has_other_threads =
      nb::len(nb::module_::import_("sys").attr("_current_exceptions")()) > 1;
  if (!read || !stop || !start || has_other_threads) return false;
  read(), stop(), start();  // start them now, or several callers might race to
  return true;
}

}  // namespace

int blas_threads() {
  const int threads = count_in_mkl_domain ? count_in_mkl_domain(kMklBlasDomain)
                      : count_threads     ? count_threads()
                                          : 0;
  return threads > 0 ? threads : INT_MAX;  // BLIS gives -1 until a number is set
}

void bind_blas_threads(nb::module_& module) {
  module.def("follow_blas_threads", follow_blas_threads, "path"_a);
  module.def("restart_openblas", restart_openblas, "path"_a);
}

}  // namespace tilemul
