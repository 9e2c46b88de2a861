// The extension module: a thin front to the core library. Its callers, in Python, check shapes.
#define TILEMUL_IMPORTS_NUMPY
#include <nanobind/stl/string.h>

#include "kernels/kernels.h"
#include "numpy_api.h"
#include "run/probes.h"
#include "threads/cpus.h"
#include "threads/pool.h"

NB_MODULE(_native, module) {
  using namespace tilemul;
  using namespace nb::literals;
  if (_import_array() < 0) throw nb::python_error();
  nb::set_leak_warnings(false);  // caches live until the process ends
  module.attr("isa") = isa().name;
  module.attr("vector_bytes") = isa().vector_bytes;
  bind_calls(module);
  bind_dense(module);
  bind_sparse(module);

  module.def("set_num_threads", set_num_threads, "threads"_a);
  module.def("get_num_threads", num_threads);
  module.def("cgroup_cpus", cgroup_cpus, "root"_a);
  module.def(
      "borrow_openmp",
      [](std::uintptr_t team, int threads) {
        return borrow_openmp(reinterpret_cast<OpenMpParallel>(team), threads);
      },
      "team"_a, "threads"_a);
  module.def(
      "peak_flops",
      [](const std::string& type) {
        return peak_flops(type == "float64" ? DType::float64 : DType::float32);
      },
      "dtype"_a);
  module.def("read_bandwidth", read_bandwidth, "nbytes"_a);
}
