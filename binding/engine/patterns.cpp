#include "engine/patterns.h"

#include <nanobind/stl/pair.h>

#include "operand/csr.h"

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

nb::tuple arrays_of(const std::vector<Pattern>& parts) {
  const auto joined = [&](std::vector<std::uint32_t> Pattern::* list) {
    npy_intp length = 0;
    for (const Pattern& part : parts) length += (part.*list).size();
    nb::object array = checked(PyArray_SimpleNew(1, &length, NPY_UINT32));
    std::uint32_t* to = numbers_of<std::uint32_t>(array, DType::uint32);
    for (const Pattern& part : parts) to = std::copy((part.*list).begin(), (part.*list).end(), to);
    return array;
  };
  return nb::make_tuple(joined(&Pattern::rows), joined(&Pattern::lengths),
                        joined(&Pattern::columns));
}

// Calls use(csr). `given` is an `Entries`, which Python has checked.
template <class Use>
auto with_csr(const nb::tuple& given, Use use) {
  const auto [height, width] = nb::cast<Sizes>(given.attr("shape"));
  const nb::object rows = given.attr("rows"), starts = given.attr("starts"),
                   columns = given.attr("cols");
  const auto of_type = [&, height = height, width = width](auto column, DType type) {
    return use(Csr<decltype(column)>{{height, width},
                                     PyArray_SIZE(as_array(rows)),
                                     numbers_of<Int>(rows, DType::int64),
                                     numbers_of<Int>(starts, DType::int64),
                                     numbers_of<decltype(column)>(columns, type)});
  };
  return holds(columns, DType::int32) ? of_type(std::int32_t{}, DType::int32)
                                      : of_type(Int{}, DType::int64);
}

nb::tuple find_blocks(const nb::tuple& given, Sizes block) {
  std::vector<Pattern> parts;
  with_csr(given, [&](const auto& csr) {
    without_gil([&] { parts = csr.find_blocks(block.first, block.second, available_threads()); });
  });
  return arrays_of(parts);
}

// `data` has a row of real numbers for each element.
void fill_blocks(const nb::tuple& given, const Index& index, nb::handle data, nb::handle values) {
  const DType type = format_of(PyArray_DESCR(as_array(data))).type;
  const char* const from = numbers_of<char>(data, type);
  char* const to = numbers_of<char>(values, type);
  const Int numbers = PyArray_DIM(as_array(data), 1);
  with_csr(given, [&](const auto& csr) {
    without_gil([&] { csr.fill(*index.index, type, numbers, from, to, available_threads()); });
  });
}

Sizes fastest_block(const nb::tuple& given, nb::handle dtype, Int vectors) {
  return with_csr(given, [&](const auto& csr) {
    return csr.fastest_block(accumulator_of(format_of(dtype).type), vectors);
  });
}

Index product_index(nb::handle a, nb::handle b) {
  const SparseFactor left = read_factor(a), right = read_factor(b);
  Index product;
  without_gil([&, threads = available_threads()] {
    product.index = std::make_shared<BlockIndex>(
        left.side(0), right.side(1), pattern_of_product(left, right, BlockOrder::sorted, threads),
        threads);
  });
  return product;
}

nb::tuple pattern_of_index(const Index& given) {
  const BlockIndex::Rows& stored = given.index->rows(false);
  std::vector<Pattern> whole(1);
  Pattern& pattern = whole[0];
  for (Int row = 0; row + 1 < stored.starts.size(); ++row) {
    const Int length = stored.starts[row + 1] - stored.starts[row];
    if (length) pattern.rows.push_back(row), pattern.lengths.push_back(length);
  }
  pattern.columns.resize(stored.columns.size());
  for (Int i = 0; i < stored.columns.size(); ++i) pattern.columns[i] = stored.columns[i];
  return arrays_of(whole);
}

}  // namespace

SparseFactor read_factor(nb::handle factor) {
  return {nb::cast<const Index&>(factor.attr("pattern")).index,
          nb::cast<bool>(factor.attr("transposed"))};
}

NarrowInts read_narrow(nb::handle numbers) {
  PyArrayObject* const array = as_array(numbers);
  if (!PyArray_ISUNSIGNED(array) || PyArray_ITEMSIZE(array) > 4 || !PyArray_ISCARRAY_RO(array)) {
    throw nb::value_error("a pattern has contiguous arrays of narrow unsigned integers");
  }
  return {PyArray_BYTES(array), PyArray_SIZE(array), PyArray_ITEMSIZE(array)};
}

void bind_patterns(nb::module_& module) {
  module.def("find_blocks", find_blocks, "entries"_a, "block"_a);
  module.def("fill_blocks", fill_blocks, "entries"_a, "index"_a, "data"_a, "values"_a);
  module.def("fastest_block", fastest_block, "entries"_a, "dtype"_a, "vectors"_a);
  module.def("product_index", product_index, "a"_a, "b"_a);
  module.def("pattern_of_index", pattern_of_index, "index"_a);
}

}  // namespace tilemul
