#include "operand/padding.h"

#include <cstring>

#include "base/convert.h"
#include "plan/patch.h"

namespace tilemul {
namespace {

// The position within an axis of this size whose element stands at `position`.
Int position_within(Border border, Int position, Int size) {
  if (position >= 0 && position < size) return position;
  if (border == Border::nearest || size == 1) return position < 0 ? 0 : size - 1;
  const Int period = border == Border::wrap ? size : 2 * size - 2 * (border == Border::mirror);
  const Int phase = (position % period + period) % period;
  return phase < size ? phase : period - phase - (border == Border::reflect);
}

template <int Bytes = 16>
void copy_strided(int bytes, char* to, Int to_step, const char* from, Int from_step, Int count) {
  if constexpr (Bytes > 1) {
    if (bytes < Bytes) return copy_strided<Bytes / 2>(bytes, to, to_step, from, from_step, count);
  }
  for (; count > 0; --count, to += to_step, from += from_step) std::memcpy(to, from, Bytes);
}

}  // namespace

struct Padding::Cursor {
  const char* operand;  // at position 0 of each axis of the window
  char* packed;
  Int lane;
  Int position[kMaxWindowRank];

  void advance(const Loop& loop, Int steps) {
    operand += steps * loop.operand, packed += steps * loop.packed, lane += steps * loop.lane;
    position[loop.window_axis] += steps * loop.positions;
  }
};

Padding::Padding(const Plan& plan, const View& view, const Vectors& vectors)
    : window_(plan.window),
      type_(plan.types.format[plan.window_operand()].type),
      packed_type_(plan.types.accumulator()) {
  const Scalar& fill = window_->fill;
  const double parts[] = {fill.real, fill.imag};
  if (is_integer(packed_type_)) {
    convert(DType::int64, reinterpret_cast<const char*>(&fill.whole), packed_type_, constant_, 1);
  } else {
    convert(DType::complex128, reinterpret_cast<const char*>(parts), packed_type_, constant_, 1);
  }
  if (!window_->is_padded) return;

  const int operand = plan.window_operand();
  Ints lane_strides;
  lane_strides.resize(plan.axes.size());
  Int lanes = 1;
  for (int i : view.lanes) lane_strides[i] = lanes, lanes *= plan.axes[i].cache_block;
  Loops all;
  for (int i = 0; i < plan.axes.size(); ++i) {
    const Axis& axis = plan.axes[i];
    if (!has(operand, axis.role) || axis.cache_block == 1) continue;
    Loop loop{axis.cache_block, axis.window ? 0 : axis.stride[operand], 0, view.stride[i]};
    if (view.lanes.contains(i)) {
      loop.lane = view.panel_bytes ? lane_strides[i] : 0;
      loop.packed = view.panel_bytes ? 0 : lane_strides[i] * view.element_bytes;
    }
    if (axis.window) loop.window_axis = axis.window - 1, loop.positions = window_step(plan, axis);
    all.push_back(loop);
  }
  for (int d = 0; d < window_->axes.size(); ++d) sides_.push_back(loops_of(d, all));

  lanes_.assign(view.panel_bytes ? lanes : 1, {view.panel_bytes ? -1 : 0, 0});
  for (int v = 0; view.panel_bytes && v < vectors.size(); ++v) {
    for (Int i = 0; i < std::min(plan.vector_lanes(), lanes - vectors[v].operand); ++i) {
      Copies& copies = lanes_[vectors[v].operand + i];
      copies.second = vectors[v].packed + i * view.element_bytes;
      if (copies.first < 0) copies.first = copies.second;
    }
  }
}

Padding::Loops Padding::loops_of(int window_axis, const Loops& all) const {
  const auto is_own = [&](const Loop& loop) {
    return loop.positions && loop.window_axis == window_axis;
  };
  Loops loops, others;
  for (const Loop& loop : all) (is_own(loop) ? loops : others).push_back(loop);
  while (loops.size() < 2) loops.push_back({1, 0, 0, 0, window_axis, 1});
  loops.sort_by([](const Loop& loop) { return loop.count; });

  const Int element = size_of(packed_type_), kStoresInVector = 4;
  const auto worth_as_line = [&](const Loop& loop) {
    if (loop.lane || (loop.positions && window_->border != Border::constant)) return Int{0};
    return loop.count * (loop.packed == element ? kStoresInVector : 1);
  };
  others.push_back({});
  others.sort_by(worth_as_line);
  for (const Loop& loop : others) {
    if (loop.count > 1 || &loop == &others.back()) loops.push_back(loop);
  }
  return loops;
}

void Padding::fill(const Origin& origin, char* packed) const {
  Cursor at{origin.data, packed, 0, {}};
  for (int d = 0; d < window_->axes.size(); ++d) {
    const WindowAxis& axis = window_->axes[d];
    at.position[d] = axis.first + origin.corner[d];
    at.operand -= at.position[d] * axis.stride;
  }
  for (int d = 0; d < window_->axes.size(); ++d) {
    const Loops& loops = sides_[d];
    const Loop &few = loops[0], &many = loops[1];
    const Int size = window_->axes[d].size, span = (many.count - 1) * many.positions;
    const auto fill_range = [&](Int first, Int end) {
      at.advance(many, first);
      for (Int i = first; i < end; ++i, at.advance(many, 1)) fill_box(&loops[2], &loops.back(), at);
      at.advance(many, -end);
    };
    for (Int i = 0; i < few.count; ++i, at.advance(few, 1)) {
      const Int first = at.position[d];
      if (first < 0) fill_range(0, std::min(many.count, ceil_div(-first, many.positions)));
      if (first + span >= size)
        fill_range(ceil_div(std::max<Int>(size - first, 0), many.positions), many.count);
    }
    at.advance(few, -few.count);
  }
}

void Padding::fill_box(const Loop* loop, const Loop* last, Cursor& at) const {
  if (loop == last) return fill_line(*loop, at);
  for (Int i = 0; i < loop->count; ++i, at.advance(*loop, 1)) fill_box(loop + 1, last, at);
  at.advance(*loop, -loop->count);
}

void Padding::fill_line(const Loop& line, const Cursor& at) const {
  const int element = size_of(packed_type_);
  const auto [first, second] = lanes_[at.lane];
  char* const to = at.packed + first;
  if (window_->border != Border::constant) {
    const char* from = at.operand;
    for (int d = 0; d < window_->axes.size(); ++d) {
      const WindowAxis& axis = window_->axes[d];
      from += position_within(window_->border, at.position[d], axis.size) * axis.stride;
    }
    if (line.packed == element && line.operand == size_of(type_)) {
      convert(type_, from, packed_type_, to, line.count);
    } else if (type_ == packed_type_) {
      copy_strided(element, to, line.packed, from, line.operand, line.count);
    } else {
      constexpr Int kChunk = 64;
      alignas(16) char stored[kChunk * 16], converted[kChunk * 16];
      for (Int done = 0; done < line.count; done += kChunk) {
        const Int count = std::min(kChunk, line.count - done);
        copy_strided(size_of(type_), stored, size_of(type_), from + done * line.operand,
                     line.operand, count);
        convert(type_, stored, packed_type_, converted, count);
        copy_strided(element, to + done * line.packed, line.packed, converted, element, count);
      }
    }
  } else if (line.packed == element && is_zero(window_->fill)) {
    std::memset(to, 0, line.count * element);
  } else {
    copy_strided(element, to, line.packed, constant_, 0, line.count);
  }
  if (second != first)
    copy_strided(element, at.packed + second, line.packed, to, line.packed, line.count);
}

Int Padding::heap_bytes() const { return bytes_of(sides_) + bytes_of(lanes_); }

}  // namespace tilemul
