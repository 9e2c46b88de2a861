#include "run/transfer.h"

#include <cstdlib>
#include <cstring>

#include "base/convert.h"

namespace tilemul {
namespace {

constexpr Int kChunk = 256;  // elements converted at a time

void copy_element(char* to, const char* from, int bytes) {
  switch (bytes) {
    case 1:
      return void(std::memcpy(to, from, 1));
    case 2:
      return void(std::memcpy(to, from, 2));
    case 4:
      return void(std::memcpy(to, from, 4));
    case 8:
      return void(std::memcpy(to, from, 8));
    default:
      return void(std::memcpy(to, from, 16));
  }
}

// values = values + beta * old, in a type that holds both exactly.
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

Transfer::Transfer(const Plan& plan, int operand, const View& view, const Extents& extents,
                   std::vector<Place> vectors)
    : format_(plan.types.format[operand]),
      result_(plan.types.result),
      width_(plan.vector_lanes()),
      is_dense_(view.panel_bytes == 0) {
  if (plan.types.is_plain(operand)) kernels_ = &plan.target->sets[int(plan.types.accumulator())];
  if (plan.types.is_widened(operand)) kernels_ = &plan.target->sets[int(format_.type)];
  const Int element = size_of(format_.type);

  lane_count_ = 1;
  Int stretch = 1;  // lanes come in contiguous stretches of this many
  for (int i : view.lanes) {
    const bool continues = plan.axes[i].stride[operand] == stretch * element;
    if (stretch == lane_count_ && continues) stretch *= extents[i];
    lane_count_ *= extents[i];
  }
  contiguous_ = stretch == lane_count_;
  if (!contiguous_ || vectors.back().operand + width_ > lane_count_) {
    lanes_.reserve(lane_count_ + width_);
    lanes_.push_back(0);
    for (int i : view.lanes) {
      extend(lanes_, extents[i], [step = plan.axes[i].stride[operand]](Int x) { return x + step; });
    }
    lanes_.resize(lane_count_ + width_, lanes_.back());
  }
  if (!kernels_) {
    scattered_ = std::move(vectors);
  } else {
    for (const Place& vector : vectors) {
      if (contiguous_ && vector.operand + width_ <= lane_count_) {
        whole_.push_back({vector.operand * element, vector.packed});
      } else if (vector.operand % stretch + width_ <= stretch) {
        whole_.push_back({lanes_[vector.operand], vector.packed});
      } else {
        scattered_.push_back(vector);
      }
    }
  }

  // The other axes, in the operand's own order.
  AxisList others;
  for (int i = 0; i < plan.axes.size(); ++i) {
    if (has(operand, plan.axes[i].role) && !view.lanes.contains(i) && extents[i] > 1) {
      others.push_back(i);
    }
  }
  others.sort_by([&](int i) { return std::uint64_t(std::abs(plan.axes[i].stride[operand])) - 1; });
  places_.push_back({0, 0});
  for (int i : others) {
    const Int step = plan.axes[i].stride[operand], packed_step = view.stride[i];
    if (run_ == Int(places_.size()) && step == run_ * element) run_ *= extents[i];
    extend(places_, extents[i],
           [=](Place x) { return Place{x.operand + step, x.packed + packed_step}; });
  }
}

Move Transfer::move() const {
  return {whole_.data(),      scattered_.data(),      lanes_.data(),       places_.data(),
          Int(whole_.size()), Int(scattered_.size()), Int(places_.size()), run_};
}

void Transfer::pack(const char* operand, char* packed) const {
  if (!kernels_) return pack_converting(operand, packed);
  kernels_->pack(move(), const_cast<char*>(operand), packed);
}

void Transfer::unpack(char* operand, char* packed, const Scalar& beta) const {
  if (!kernels_) return unpack_converting(operand, packed, beta);
  kernels_->unpack(move(), operand, packed);
}

void Transfer::gather(const char* operand, Int first, Int count, char* raw) const {
  const int element = size_of(format_.type);
  if (contiguous_) {
    std::memcpy(raw, operand + first * element, count * element);
  } else {
    for (Int i = 0; i < count; ++i)
      copy_element(raw + i * element, operand + lanes_[first + i], element);
  }
  if (format_.byte_swapped) swap_bytes(format_.type, raw, count);
}

void Transfer::pack_converting(const char* operand, char* packed) const {
  const DType sum = accumulator_of(result_);
  const Int sum_bytes = size_of(sum), vector_bytes = width_ * sum_bytes;
  alignas(64) char raw[kChunk * 16], converted[kChunk * 16 + 64];
  const auto convert_lanes = [&](const char* from, Int first, Int count, char* to) {
    const bool as_it_lies = contiguous_ && !format_.byte_swapped;
    if (!as_it_lies) gather(from, first, count, raw);
    convert(format_.type, as_it_lies ? from + first * size_of(format_.type) : raw, sum, to, count);
  };
  for (const Place& place : places_) {
    const char* const from = operand + place.operand;
    char* const to = packed + place.packed;
    for (Int first = 0; is_dense_ && first < lane_count_; first += kChunk) {
      convert_lanes(from, first, std::min(kChunk, lane_count_ - first), to + first * sum_bytes);
    }
    for (auto vector = scattered_.begin(); !is_dense_ && vector != scattered_.end();) {
      const Int first = vector->operand, count = std::min(kChunk, lane_count_ - first);
      convert_lanes(from, first, count, converted);
      for (; vector != scattered_.end() && vector->operand + width_ <= first + kChunk; ++vector) {
        const char* const lanes = converted + (vector->operand - first) * sum_bytes;
        for (Int i = 0; i < vector_bytes; i += 16)
          std::memcpy(to + vector->packed + i, lanes + i, 16);
      }
    }
  }
}

void Transfer::unpack_converting(char* operand, const char* packed, const Scalar& beta) const {
  const DType sum = accumulator_of(result_);
  const DType type = is_integer(result_) ? result_ : sum;
  const int element = size_of(format_.type);
  alignas(64) char wrapped[kChunk * 8], raw[kChunk * 16];
  for (const Place& place : places_) {
    char* const to = operand + place.operand;
    for (Int first = 0; first < lane_count_; first += kChunk) {
      const Int count = std::min(kChunk, lane_count_ - first);
      const char* values = packed + place.packed + first * size_of(sum);
      if (type != sum) convert(sum, values, type, wrapped, count), values = wrapped;
      if (is_zero(beta)) {
        convert(type, values, format_.type, raw, count);
      } else {
        gather(to, first, count, raw);
        add_scaled(type, values, format_.type, raw, count, beta);
      }
      if (format_.byte_swapped) swap_bytes(format_.type, raw, count);
      if (contiguous_) {
        std::memcpy(to + first * element, raw, count * element);
      } else {
        for (Int i = 0; i < count; ++i)
          copy_element(to + lanes_[first + i], raw + i * element, element);
      }
    }
  }
}

Int Transfer::table_bytes() const {
  return bytes_of(lanes_) + bytes_of(whole_) + bytes_of(scattered_) + bytes_of(places_);
}

}  // namespace tilemul
