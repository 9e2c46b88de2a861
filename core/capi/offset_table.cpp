#include "capi/offset_table.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <utility>

namespace tilemul {
namespace {

constexpr Int kLeastRun = 8;  // elements, to repay a call of memcpy
constexpr Int kAhead = 8;     // matrices, to prefetch

template <bool Gathers>
void move(char* operand, char* dense, Int bytes) {
  std::memcpy(Gathers ? dense : operand, Gathers ? operand : dense, bytes);
}

}  // namespace

bool steps_evenly(const std::vector<Int>& offsets) {
  for (std::size_t i = 2; i < offsets.size(); ++i) {
    if (offsets[i] - offsets[i - 1] != offsets[1] - offsets[0]) return false;
  }
  return true;
}

OffsetTable::OffsetTable(std::vector<Int> offsets, Int element_bytes)
    : first_(offsets.empty() ? 0 : offsets[0]) {
  const Int size = static_cast<Int>(offsets.size());
  if (size <= 1) return;
  step_ = offsets[1] - offsets[0];
  Int breaks = 0;
  spread_ = 0;
  for (Int i = 1; i < size; ++i) {
    const Int step = offsets[i] - offsets[i - 1];
    breaks += step != element_bytes;
    spread_ += (step == 0 ? 64 : std::log2(std::abs(double(step)))) / double(size - 1);
  }
  if (steps_evenly(offsets)) return;
  offsets_ = std::move(offsets);
  if (size < kLeastRun * (breaks + 1)) return;
  runs_.assign(size, 1);
  for (Int i = size - 2; i >= 0; --i) {
    if (offsets_[i + 1] - offsets_[i] == element_bytes) runs_[i] = runs_[i + 1] + 1;
  }
}

template <int Bytes, bool Gathers>
void OffsetTable::copy(const Range (&box)[3], char* operand, char* dense) {
  Range outer = box[0], middle = box[1];
  const OffsetTable& inner = *box[2].table;
  Int first = box[2].first, count = box[2].count;
  if (inner.is_even() && middle.table->is_even() && middle.table->step_ == count * inner.step_) {
    count *= std::exchange(middle.count, 1);
  }
  const Int corner = (*middle.table)[middle.first] + inner[first];
  const auto each_line = [&](auto copy_line) {
    for (Int i = outer.first; i < outer.first + outer.count; ++i) {
      const Int in_outer = (*outer.table)[i];
      if (i + kAhead < outer.first + outer.count) {
        __builtin_prefetch(operand + ((*outer.table)[i + kAhead] + corner));
      }
      for (Int j = middle.first; j < middle.first + middle.count; ++j, dense += count * Bytes) {
        copy_line(in_outer + (*middle.table)[j], dense);
      }
    }
  };
  if (inner.is_even()) {
    const Int start = inner[first], step = inner.step_;
    if (step == Bytes && count >= kLeastRun) {
      return each_line(
          [=](Int line, char* to) { move<Gathers>(operand + (line + start), to, count * Bytes); });
    }
    return each_line([=](Int line, char* to) {
      for (Int i = 0; i < count; ++i) {
        move<Gathers>(operand + (line + start + i * step), to + i * Bytes, Bytes);
      }
    });
  }
  const Int* const offsets = &inner.offsets_[first];
  if (inner.runs_.empty()) {
    return each_line([=](Int line, char* to) {
#pragma GCC unroll 4
      for (Int i = 0; i < count; ++i) {
        move<Gathers>(operand + (line + offsets[i]), to + i * Bytes, Bytes);
      }
    });
  }
  const Int* const runs = &inner.runs_[first];
  each_line([=](Int line, char* to) {
    for (Int i = 0; i < count; i += runs[i]) {
      const Int length = std::min(runs[i], count - i);
      move<Gathers>(operand + (line + offsets[i]), to + i * Bytes, length * Bytes);
    }
  });
}

template <bool Gathers>
void OffsetTable::copy_any(const Range (&box)[3], int element_bytes, char* operand, char* dense) {
  constexpr decltype(&copy<1, Gathers>) by_size[] = {
      copy<1, Gathers>, copy<2, Gathers>, copy<4, Gathers>, copy<8, Gathers>, copy<16, Gathers>};
  by_size[__builtin_ctz(element_bytes)](box, operand, dense);
}

void OffsetTable::gather(const Range (&box)[3], int element_bytes, const char* operand,
                         char* dense) {
  copy_any<true>(box, element_bytes, const_cast<char*>(operand), dense);
}

void OffsetTable::scatter(const Range (&box)[3], int element_bytes, char* operand,
                          const char* dense) {
  copy_any<false>(box, element_bytes, operand, const_cast<char*>(dense));
}

}  // namespace tilemul
