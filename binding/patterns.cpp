#include "patterns.h"

#include <nanobind/stl/pair.h>

namespace tilemul {
namespace {

using namespace nb::literals;

bool holds(nb::handle array, DType type) {
  return format_of(PyArray_DESCR(as_array(array))).type == type;
}

template <class T>
T* numbers_of(nb::handle array, DType type) {
  if (!holds(array, type) || !PyArray_ISCARRAY_RO(as_array(array))) {
    throw nb::value_error("indices must be contiguous arrays of their own type");
  }
  return static_cast<T*>(PyArray_DATA(as_array(array)));
}

nb::tuple arrays_of(const Pattern& pattern) {
  const auto array_of = [](const std::vector<std::uint32_t>& numbers) {
    npy_intp count = numbers.size();
    nb::object array = checked(PyArray_SimpleNew(1, &count, NPY_UINT32));
    std::copy(numbers.begin(), numbers.end(), numbers_of<std::uint32_t>(array, DType::uint32));
    return array;
  };
  return nb::make_tuple(array_of(pattern.rows), array_of(pattern.lengths), array_of(pattern.columns));
}

// `given` is the shape, and the rows, starts and columns, which Python has checked.
template <class Use>
auto with_entries(const nb::tuple& given, Use use) {
  const auto [height, width] = nb::cast<Sizes>(given[0]);
  const auto of_type = [&, height = height, width = width](auto column, DType type) {
    return use(Entries<decltype(column)>{{height, width},
                                         PyArray_SIZE(as_array(given[1])),
                                         numbers_of<Int>(given[1], DType::int64),
                                         numbers_of<Int>(given[2], DType::int64),
                                         numbers_of<decltype(column)>(given[3], type)});
  };
  return holds(given[3], DType::int32) ? of_type(std::int32_t{}, DType::int32)
                                       : of_type(Int{}, DType::int64);
}

nb::tuple cut_into_blocks(const nb::tuple& given, Sizes block) {
  return with_entries(given, [&](const auto& entries) {
    npy_intp count = entries.count();
    const nb::object places = checked(PyArray_SimpleNew(1, &count, NPY_INT64));
    bool may_repeat;
    const Pattern pattern = pattern_of_entries(entries, {entries.shape[0], block.first},
                                               {entries.shape[1], block.second},
                                               numbers_of<Int>(places, DType::int64), may_repeat);
    return nb::make_tuple(arrays_of(pattern), places, may_repeat);
  });
}

Sizes choose_block(const nb::tuple& given, nb::handle dtype, Int vectors) {
  return with_entries(given, [&](const auto& entries) {
    return fastest_block(entries, accumulator_of(format_of(dtype).type), vectors);
  });
}

nb::tuple product_pattern(nb::handle a, nb::handle b) {
  return arrays_of(pattern_of_product(oriented(a), oriented(b), [] {
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
  }));
}

}  // namespace

Oriented oriented(nb::handle factor) {
  return {nb::cast<const Index&>(factor[0]).index, nb::cast<bool>(factor[1])};
}

Pattern read_pattern(const nb::tuple& arrays) {
  const auto vector_of = [](nb::handle array) {
    const std::uint32_t* const numbers = numbers_of<std::uint32_t>(array, DType::uint32);
    return std::vector<std::uint32_t>(numbers, numbers + PyArray_SIZE(as_array(array)));
  };
  return {vector_of(arrays[0]), vector_of(arrays[1]), vector_of(arrays[2])};
}

void bind_patterns(nb::module_& module) {
  module.def("cut_into_blocks", cut_into_blocks, "entries"_a, "block"_a);
  module.def("fastest_block", choose_block, "entries"_a, "dtype"_a, "vectors"_a);
  module.def("product_pattern", product_pattern, "a"_a, "b"_a);
}

}  // namespace tilemul
