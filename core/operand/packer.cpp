#include "operand/packer.h"

#include <cstdlib>
#include <cstring>
#include <numeric>

#include "base/convert.h"
#include "plan/recast.h"

namespace tilemul {
namespace {

constexpr Int kChunk = 256;  // elements converted at a time

// Copies `count` elements between a contiguous run and their `offsets` in an operand.
template <bool Gathers, int Bytes = 16>
void copy_elements(int bytes, char* to, const char* from, const Int* offsets, Int count) {
  if constexpr (Bytes > 1) {
    if (bytes < Bytes) return copy_elements<Gathers, Bytes / 2>(bytes, to, from, offsets, count);
  }
#pragma GCC unroll 4
  for (Int i = 0; i < count; ++i) {
    std::memcpy(to + (Gathers ? i * Bytes : offsets[i]), from + (Gathers ? offsets[i] : i * Bytes),
                Bytes);
  }
}

// old = values + beta * old, computed in a type that holds both exactly.
void add_scaled(DType from, const char* values, DType to, char* old, Int count,
                const Scalar& beta) {
  if (is_integer(from) && is_integer(to)) {
    std::uint64_t sums[kChunk], terms[kChunk];
    convert(from, values, DType::uint64, reinterpret_cast<char*>(sums), count);
    convert(to, old, DType::uint64, reinterpret_cast<char*>(terms), count);
    for (Int i = 0; i < count; ++i) sums[i] += static_cast<std::uint64_t>(beta.whole) * terms[i];
    return convert(DType::uint64, reinterpret_cast<char*>(sums), to, old, count);
  }
  double sums[kChunk][2], terms[kChunk][2];
  convert(from, values, DType::complex128, reinterpret_cast<char*>(sums), count);
  convert(to, old, DType::complex128, reinterpret_cast<char*>(terms), count);
  for (Int i = 0; i < count; ++i) {
    sums[i][0] += beta.real * terms[i][0] - (beta.imag != 0 ? beta.imag * terms[i][1] : 0);
    sums[i][1] += beta.real * terms[i][1] + (beta.imag != 0 ? beta.imag * terms[i][0] : 0);
  }
  convert(DType::complex128, reinterpret_cast<char*>(sums), to, old, count);
}

}  // namespace

Packer::Packer(const Plan& plan, int operand, const View& view, const Extents& extents,
               const Vectors& vectors, const Int* corner)
    : kernels_(plan.stored[operand]),
      format_(plan.types.format[operand]),
      packed_type_(plan.types.accumulator()),
      result_(plan.types.result),
      element_(plan.stored_bytes(operand)),
      step_stride_(plan.is_interleaved(operand) ? std::optional(plan.k_pack.stride[operand])
                                                : std::nullopt),
      width_(plan.vector_lanes()),
      is_dense_(view.panel_bytes == 0),
      conjugates_(plan.has_planes && operand != C && plan.types.conj[operand]) {
  // Calls visit with the function from an index along an axis to its offset in the operand.
  const auto along = [&](int i, auto visit) {
    if (const Int* table = plan.table_of(plan.axes[i], operand)) {
      return visit(
          [at = table + corner[i], first = table[corner[i]]](Int j) { return at[j] - first; });
    }
    visit([stride = plan.axes[i].stride[operand]](Int j) { return j * stride; });
  };

  for (int i : view.lanes) {
    const Axis& axis = plan.axes[i];
    contiguous_ &=
        extents[i] == 1 || (axis.stride[operand] == lane_count_ * element_ && !axis.table[operand]);
    lane_count_ *= extents[i];
  }
  if (!contiguous_ || vectors.back().operand + width_ > lane_count_) {
    lanes_.reserve(lane_count_ + width_);
    lanes_.push_back(0);
    for (int i : view.lanes) {
      along(i, [&](auto offset) {
        extend(lanes_, extents[i], [=](Int lane, Int j) { return lane + offset(j); });
      });
    }
    for (Int i = 0; i < width_; ++i) lanes_.push_back(lanes_.back());
  }
  classify_vectors(vectors, plan.is_window(operand) && format_.type == DType::float32);
  if (!is_dense_ && (!kernels_ || plan.is_window(operand))) in_panels_ = vectors;

  // The other axes, in the operand's own order.
  AxisList others;
  Int place_count = 1;
  for (int i = 0; i < plan.axes.size(); ++i) {
    if (plan.axes[i].tag == kPlanesTag) {
      plane_ = view.stride[i];
    } else if (has(operand, plan.axes[i].role) && !view.lanes.contains(i) && extents[i] > 1) {
      others.push_back(i), place_count *= extents[i];
    }
  }
  others.sort_by([&](int i) { return std::uint64_t(std::abs(plan.axes[i].stride[operand])) - 1; });
  places_.reserve(place_count);
  places_.push_back({0, 0});
  for (int i : others) {
    along(i, [&](auto offset) {
      extend(places_, extents[i], [=, step = view.stride[i]](Place x, Int j) {
        return Place{x.operand + offset(j), x.packed + j * step};
      });
    });
  }
  if (kernels_ && !scattered_.empty()) measure_run();
}

// Tells the vectors that are contiguous in the operand from those that must be gathered.
void Packer::classify_vectors(const Vectors& vectors, bool may_read_gaps) {
  const auto is_even = [&](Int first, Int step) {
    if (!kernels_ || first + width_ > lane_count_) return false;
    for (Int i = 1; i < width_ && !contiguous_; ++i) {
      if (lanes_[first + i] != lanes_[first] + i * step) return false;
    }
    return true;
  };
  for (const Place& vector : vectors) {
    const bool whole = is_even(vector.operand, element_);
    if (may_read_gaps && !whole && !contiguous_ && is_even(vector.operand, 2 * element_)) {
      alternate_.push_back({lanes_[vector.operand], vector.packed});
      continue;
    }
    Vectors& list = whole ? whole_ : scattered_;
    list.reserve(vectors.size());
    const Int offset = !whole        ? vector.operand
                       : contiguous_ ? vector.operand * element_
                                     : lanes_[vector.operand];
    list.push_back({offset, vector.packed});
  }
}

// Finds the greatest length that divides the places into runs that are contiguous in the operand.
void Packer::measure_run() {
  run_ = places_.size();
  for (Int i = 1, start = 0; i < places_.size() && run_ > 1; ++i) {
    if (places_[i].operand == places_[i - 1].operand + element_) continue;
    if (i - start != run_) run_ = std::gcd(run_, i);
    start = i;
  }
}

Move Packer::move() const {
  return {whole_.begin(),
          scattered_.begin(),
          lanes_.begin(),
          places_.begin(),
          whole_.size(),
          scattered_.size(),
          places_.size(),
          run_,
          step_stride_.value_or(0),
          alternate_.begin(),
          alternate_.size(),
          plane_,
          conjugates_};
}

inline void Packer::pack_places(const char* operand, char* packed, Int first, Int end) const {
  if (!kernels_) return pack_converting(operand, packed, {0, first}, {lane_count_, end});
  Move some = move();
  some.places += first, some.place_count = end - first;
  (step_stride_ ? kernels_->interleave : kernels_->pack)(some, const_cast<char*>(operand), packed);
}

void Packer::pack(const char* operand, char* packed) const {
  pack_places(operand, packed, 0, places_.size());
}

void Packer::pack_within(const Span& array, const char* operand, char* packed) const {
  Span lanes{0, (lane_count_ - 1) * element_};
  if (!contiguous_) {
    const auto [lowest, highest] = std::minmax_element(lanes_.begin(), lanes_.end());
    lanes = {*lowest, *highest};
  }
  const auto is_run_within = [&](Int first) {
    return places_[first].operand + lanes.lowest >= array.lowest &&
           places_[first + run_ - 1].operand + lanes.highest <= array.highest;
  };
  for (Int first = 0, end = 0; first < places_.size(); first = end) {
    const bool is_within = is_run_within(first);
    while (end < places_.size() && is_run_within(end) == is_within) end += run_;
    is_within ? pack_places(operand, packed, first, end)
              : pack_converting(operand, packed, {0, first}, {lane_count_, end}, &array);
  }
}

void Packer::unpack(char* operand, char* packed, const Scalar& beta) const {
  if (!kernels_) return unpack_converting(operand, packed, beta, 0, {lane_count_, places_.size()});
  kernels_->unpack(move(), operand, packed);
}

void Packer::move_part(bool packs, char* operand, char* packed, Part part) const {
  Int done = 0;  // the lanes of the vectors that lie wholly within the part
  if (kernels_ && part.lanes >= width_) {
    const Int last = (part.lanes - width_) * size_of(packed_type_);
    const auto count_within = [&](const Vectors& list) {
      const auto is_within = [&](const Place& vector) { return vector.packed <= last; };
      return std::partition_point(list.begin(), list.end(), is_within) - list.begin();
    };
    Move some = move();
    some.whole_count = count_within(whole_), some.scattered_count = count_within(scattered_);
    some.place_count = part.places, some.run = run_ == places_.size() ? part.places : 1;
    (packs ? kernels_->pack : kernels_->unpack)(some, operand, packed);
    done = part.lanes == lane_count_ ? part.lanes : part.lanes & -width_;
  }
  if (done == part.lanes) return;
  packs ? pack_converting(operand, packed, {done, 0}, part)
        : unpack_converting(operand, packed, kZero, done, part);
}

void Packer::gather(const char* operand, Int first, Int count, char* raw) const {
  const int element = size_of(format_.type);
  if (contiguous_) {
    std::memcpy(raw, operand + first * element, count * element);
  } else {
    copy_elements<true>(element, raw, operand, &lanes_[first], count);
  }
  if (format_.byte_swapped) swap_bytes(format_.type, raw, count);
}

void Packer::pack_converting(const char* operand, char* packed, Part start, Part part,
                             const Span* array) const {
  const Int packed_bytes = size_of(packed_type_), vector_bytes = width_ * packed_bytes;
  alignas(64) char raw[kChunk * 16], rounded[kChunk * 2], converted[kChunk * 16 + 64];
  const auto convert_lanes = [&](const char* from, Int first, Int count, char* to) {
    if (array) {
      Int offsets[kChunk];
      for (Int i = 0; i < count; ++i) {
        const Int lane = contiguous_ ? (first + i) * element_ : lanes_[first + i];
        offsets[i] = std::clamp(from - operand + lane, array->lowest, array->highest);
      }
      copy_elements<true>(int(element_), raw, operand, offsets, count);
      return convert(format_.type, raw, packed_type_, to, count);
    }
    if (format_.type == packed_type_ && !format_.rounded_to) return gather(from, first, count, to);
    const bool as_it_lies = contiguous_ && !format_.byte_swapped;
    if (!as_it_lies) gather(from, first, count, raw);
    const char* const stored = as_it_lies ? from + first * size_of(format_.type) : raw;
    if (!format_.rounded_to) return convert(format_.type, stored, packed_type_, to, count);
    convert(format_.type, stored, *format_.rounded_to, rounded, count);
    convert(*format_.rounded_to, rounded, packed_type_, to, count);
  };
  for (Int p = start.places; p < part.places; ++p) {
    const Place& place = places_[p];
    const char* const from = operand + place.operand;
    char* const to = packed + place.packed;
    for (Int first = start.lanes; is_dense_ && first < part.lanes; first += kChunk) {
      convert_lanes(from, first, std::min(kChunk, part.lanes - first), to + first * packed_bytes);
    }
    for (auto vector = in_panels_.begin(); vector != in_panels_.end();) {
      const Int first = vector->operand, count = std::min(kChunk, lane_count_ - first);
      convert_lanes(from, first, count, converted);
      for (; vector != in_panels_.end() && vector->operand + width_ <= first + kChunk; ++vector) {
        const char* const lanes = converted + (vector->operand - first) * packed_bytes;
        for (Int i = 0; i < vector_bytes; i += 16)
          std::memcpy(to + vector->packed + i, lanes + i, 16);
      }
    }
  }
}

void Packer::unpack_converting(char* operand, const char* packed, const Scalar& beta,
                               Int first_lane, Part part) const {
  const DType sum = accumulator_of(result_);
  const DType type = is_integer(result_) ? result_ : sum;
  const int element = size_of(format_.type);
  alignas(64) char wrapped[kChunk * 8], raw[kChunk * 16];
  for (Int p = 0; p < part.places; ++p) {
    const Place& place = places_[p];
    char* const to = operand + place.operand;
    for (Int first = first_lane; first < part.lanes; first += kChunk) {
      const Int count = std::min(kChunk, part.lanes - first);
      const char* values = packed + place.packed + first * size_of(sum);
      if (type != sum) convert(sum, values, type, wrapped, count), values = wrapped;
      if (!is_zero(beta)) {
        gather(to, first, count, raw);
        add_scaled(type, values, format_.type, raw, count, beta), values = raw;
      } else if (type != format_.type || format_.byte_swapped) {
        convert(type, values, format_.type, raw, count), values = raw;
      }
      if (format_.byte_swapped) swap_bytes(format_.type, raw, count);
      if (contiguous_) {
        std::memcpy(to + first * element, values, count * element);
      } else {
        copy_elements<false>(element, to, values, &lanes_[first], count);
      }
    }
  }
}

Int Packer::heap_bytes() const {
  return lanes_.heap_bytes() + whole_.heap_bytes() + alternate_.heap_bytes() +
         scattered_.heap_bytes() + in_panels_.heap_bytes() + places_.heap_bytes();
}

}  // namespace tilemul
