// Plans of products through the caller's offset tables.
#include <numeric>

#include "capi/plan.h"
#include "capi/table_product.h"

using namespace tilemul;

namespace {

std::vector<Int> read_table(const int64_t* given, Int size, Int element, int operand,
                            const char* name) {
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
  return offsets;
}

// The indices of an axis may be taken in any order, so take that of its largest operand's memory,
// unless that spoils the even steps of one nearly as large. An empty table is all zero.
void sort_axis(std::vector<Int> (&tables)[3][4], int role) {
  const auto size = [&](int operand) {
    double count = !tables[operand][role].empty();
    for (const auto& table : tables[operand]) count *= double(std::max<Int>(table.size(), 1));
    return count;
  };
  int largest = C;
  for (int operand : {A, B}) largest = size(operand) > size(largest) ? operand : largest;
  const std::vector<Int>& keys = tables[largest][role];
  if (steps_evenly(keys)) return;
  std::vector<Int> order(keys.size());
  std::iota(order.begin(), order.end(), 0);
  std::sort(order.begin(), order.end(),
            [&](Int i, Int j) { return std::pair(keys[i], i) < std::pair(keys[j], j); });

  std::vector<Int> sorted[3];
  bool spoils = false;
  for (int operand : {A, B, C}) {
    const std::vector<Int>& table = tables[operand][role];
    for (std::size_t i = 0; i < table.size(); ++i) sorted[operand].push_back(table[order[i]]);
    spoils |= steps_evenly(table) && !steps_evenly(sorted[operand]);
  }
  if (spoils && size(largest) < 4 * (size(A) + size(B) + size(C) - size(largest))) return;
  for (int operand : {A, B, C}) tables[operand][role] = std::move(sorted[operand]);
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
    std::vector<Int> offsets[3][4];
    for (int operand : {A, B, C}) {
      const auto& [batch, row, column] = kRolesOf[operand];
      result.is_empty[operand] =
          count == 0 || problem.extents[row] == 0 || problem.extents[column] == 0;
      if (result.is_empty[operand]) continue;
      const Int element = size_of(problem.types.format[operand].type);
      const tilemul_offsets& from = *given[operand];
      std::vector<Int>* const tables = offsets[operand];
      if (from.batch || (operand == C && count > 1)) {
        tables[batch] = read_table(from.batch, count, element, operand, "batch");
      }
      tables[row] = read_table(from.row, problem.extents[row], element, operand, "row");
      tables[column] = read_table(from.column, problem.extents[column], element, operand, "column");
    }
    for (int role = 0; role < 4; ++role) sort_axis(offsets, role);
    for (int operand : {A, B, C}) {
      for (int role : kRolesOf[operand]) {
        problem.tables[operand][role] = OffsetTable(std::move(offsets[operand][role]),
                                                    size_of(problem.types.format[operand].type));
      }
    }
    result.operation = std::make_shared<TableProduct>(std::move(problem));
    return result;
  });
}
