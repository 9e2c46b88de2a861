// The extension module: a thin layer over the core library. Its callers, in Python, check shapes.
#define TILEMUL_IMPORTS_NUMPY
#include <nanobind/stl/string.h>

#include "engine/numpy_api.h"
#include "engine/overlap.h"
#include "microkernels/family.h"
#include "ops/gemm/special_cases.h"
#include "platform/cgroups.h"
#include "platform/cpus.h"
#include "platform/memory.h"
#include "threads/pool.h"
#include "tilemul.h"

// The digits of Python's integers depend on this, and nanobind reads them directly.
static_assert(SIZEOF_VOID_P == sizeof(void*), "Python's headers describe another platform");

namespace tilemul {

// Each adds the classes and functions of one file.
using Bind = void(nb::module_&);
Bind bind_calls, bind_call_cache, bind_cost_model, bind_attention, bind_grouped, bind_hazards,
    bind_gemm, bind_rowwise, bind_shortcut, bind_specs, bind_sparse, bind_patterns, bind_tensors,
    bind_result_memory, bind_blas_threads, bind_product_hooks, bind_probes, bind_guards,
    bind_timed_calls, bind_scipy_products, bind_convolution, bind_filters;

}  // namespace tilemul

NB_MODULE(_native, module) {
  using namespace tilemul;
  using namespace nb::literals;
  if (_import_array() < 0) throw nb::python_error();
  nb::set_leak_warnings(false);  // caches live until the process ends
  module.attr("version") = tilemul_version();
  module.attr("isa") = isa().name;
  module.def("dot_products", [] {
    PyListOf<nb::str> names;
    for (const DotProductFamily& kernels : dot_product_families(isa())) {
      const nb::str name(kernels.family->instruction);
      if (!PySequence_Contains(names.ptr(), name.ptr())) names.append(name);
    }
    return names;
  });
  module.attr("vector_bytes") = isa().vector_bytes;
  for (Bind* bind : {bind_guards,        bind_calls,       bind_call_cache,     bind_cost_model,
                     bind_attention,     bind_grouped,     bind_hazards,        bind_gemm,
                     bind_rowwise,       bind_shortcut,    bind_specs,          bind_sparse,
                     bind_patterns,      bind_tensors,     bind_result_memory,  bind_blas_threads,
                     bind_product_hooks, bind_timed_calls, bind_scipy_products, bind_probes,
                     bind_convolution,   bind_filters})
    bind(module);

  module.def("set_num_threads", set_num_threads, "threads"_a);
  module.def("get_num_threads", num_threads);
  module.def("set_fast_complex", set_fast_complex, "is_enabled"_a);
  module.def("fast_complex", fast_complex);
  module.def("threads_in_variable", threads_in_variable, "name"_a);
  module.def("trim_heap", trim_heap);
  module.def("physical_memory_bytes", physical_memory_bytes);
  module.def(
      "evict_pages",
      [](std::uintptr_t address, std::size_t bytes) {
        evict_pages(reinterpret_cast<void*>(address), bytes);
      },
      "address"_a, "nbytes"_a);
  module.def("cgroup_cpus", cgroup_cpus, "root"_a);
  module.def("cgroup_memory_bytes", cgroup_memory_bytes, "root"_a);
  module.def(
      "limit_this_thread", [](int threads) { return borrow_openmp(nullptr, threads); },
      "threads"_a);
  module.def(
      "overlaps_itself",
      [](const PyInts& shape, const PyInts& strides, Int item_bytes) {
        return overlaps_itself({nullptr, nullptr, 0, item_bytes, ints_of(shape), ints_of(strides)});
      },
      "shape"_a, "strides"_a, "item_bytes"_a);
}
