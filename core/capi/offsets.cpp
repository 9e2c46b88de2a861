// Plans of products through the caller's offset tables.
#include "capi/plan.h"
#include "capi/table_product.h"

using namespace tilemul;

namespace {

OffsetTable read_table(const int64_t* given, Int size, Int element, int operand, const char* name) {
  if (!given) refuse("the ", name, " offsets of ", kOperandNames[operand], " are NULL");
  std::vector<Int> offsets(size);
  const Int limit = kMaxSpanBytes / 8 / element;
  for (Int i = 0; i < size; ++i) {
    if (given[i] <= -limit || given[i] >= limit) {
      refuse(name, " offset ", i, " of ", kOperandNames[operand], " is too large to address");
    }
    offsets[i] = given[i] * element;
  }
  if (operand == C) {
    std::vector<Int> sorted = offsets;
    std::sort(sorted.begin(), sorted.end());
    if (const auto twice = std::adjacent_find(sorted.begin(), sorted.end());
        twice != sorted.end()) {
      refuse("c has the ", name, " offset ", *twice / element, " twice, so its elements coincide");
    }
  }
  return OffsetTable(std::move(offsets), element);
}

}  // namespace

tilemul_status tilemul_plan_offsets(int64_t count, int64_t m, int64_t n, int64_t k,
                                    const tilemul_offsets* a, const tilemul_offsets* b,
                                    const tilemul_offsets* c, tilemul_plan** plan) {
  return deliver(plan, [&] {
    check_size(count, "count"), check_size(m, "m"), check_size(n, "n"), check_size(k, "k");
    if (double(count) * double(m) * double(n) * double(std::max<Int>(k, 1)) >= 0x1p62) {
      refuse("the product is too large: it has 2**62 terms or more");
    }
    const tilemul_offsets* const given[3] = {a, b, c};
    TableProblem problem{{count, m, n, k}, {}, read_types(given)};
    tilemul_plan result{nullptr, problem.types.result, {}, false};
    for (int operand : {A, B, C}) {
      const auto& [batch, row, column] = kRolesOf[operand];
      result.is_empty[operand] =
          count == 0 || problem.extents[row] == 0 || problem.extents[column] == 0;
      if (result.is_empty[operand]) continue;
      const Int element = size_of(problem.types.format[operand].type);
      const tilemul_offsets& from = *given[operand];
      OffsetTable* const tables = problem.tables[operand];
      if (from.batch || (operand == C && count > 1)) {
        tables[batch] = read_table(from.batch, count, element, operand, "batch");
      }
      tables[row] = read_table(from.row, problem.extents[row], element, operand, "row");
      tables[column] = read_table(from.column, problem.extents[column], element, operand, "column");
    }
    result.operation = std::make_shared<TableProduct>(std::move(problem));
    return result;
  });
}
