#include "array.h"

#ifdef _WIN32
#define NOMINMAX
#include <windows.h>
#else
#include <sys/mman.h>
#include <unistd.h>
#endif

#include <algorithm>
#include <cmath>
#include <cstring>
#include <utility>

namespace {

constexpr char kPoison = '\xff';  // NaN in every floating type

bool is_integer(tilemul_dtype dtype) { return dtype >= TILEMUL_INT8; }

Number random_value(tilemul_dtype dtype) {
  const Int least = dtype >= TILEMUL_UINT8 ? 0 : -3;
  return {std::uint64_t(random_in(least, 3)),
          std::uint64_t(is_complex(dtype) ? random_in(-3, 3) : 0)};
}

// The nearest half, ties to even. `bits` of its significand are stored.
std::uint16_t half_of(Int value, int bits, int bias) {
  if (value == 0) return 0;
  int exponent;
  const double fraction = std::frexp(std::abs(double(value)), &exponent);
  const auto significand = Int(std::nearbyint(std::ldexp(fraction, bits + 1)));
  const Int infinity = Int{2 * bias + 1} << bits;
  const Int magnitude = std::min((Int{exponent + bias - 2} << bits) + significand, infinity);
  return std::uint16_t(magnitude | (value < 0 ? 0x8000 : 0));
}

void encode(tilemul_dtype dtype, Number number, char* to) {
  const auto put = [&](const auto& value) { std::memcpy(to, &value, bytes_of(dtype)); };
  const Int real = Int(number.real), imag = Int(number.imag);
  if (is_integer(dtype)) return put(real);
  if (dtype == TILEMUL_FLOAT16) return put(half_of(real, 10, 15));
  if (dtype == TILEMUL_BFLOAT16) return put(half_of(real, 7, 127));
  const float singles[] = {float(real), float(imag)};
  const double doubles[] = {double(real), double(imag)};
  dtype == TILEMUL_FLOAT32 || dtype == TILEMUL_COMPLEX64 ? put(singles) : put(doubles);
}

void drop_sign_of_zero(tilemul_dtype dtype, char* element) {
  const Int bytes = bytes_of(dtype), part = is_complex(dtype) ? bytes / 2 : bytes;
  for (char* first = element; first < element + bytes && !is_integer(dtype); first += part) {
    if (first[part - 1] == '\x80' && std::count(first, first + part, 0) == part - 1)
      first[part - 1] = 0;
  }
}

}  // namespace

Int bytes_of(tilemul_dtype dtype) {
  constexpr Int sizes[] = {4, 8, 8, 16, 2, 2, 1, 2, 4, 8, 1, 2, 4, 8};
  return sizes[dtype - TILEMUL_FLOAT32];
}

bool is_complex(tilemul_dtype dtype) {
  return dtype == TILEMUL_COMPLEX64 || dtype == TILEMUL_COMPLEX128;
}

tilemul_dtype operand_dtype(tilemul_dtype result) {
  for (;;) {
    const tilemul_dtype dtype = one_in(4) ? any_dtype() : result;
    if (is_integer(result) ? is_integer(dtype) : is_complex(result) || !is_complex(dtype))
      return dtype;
  }
}

Number random_scalar(tilemul_dtype dtype) { return one_in(2) ? Number{1, 0} : random_value(dtype); }

Sizes row_major(const Sizes& extents) {
  Sizes strides(extents.size(), 1);
  for (Int i = Int(extents.size()) - 1; i > 0; --i) strides[i - 1] = strides[i] * extents[i];
  return strides;
}

Sizes random_strides(const Sizes& extents) {
  Sizes strides(extents.size());
  Int step = one_in(8) ? 2 : 1;
  for (Int axis : shuffled(steps(Int(extents.size())))) {
    strides[axis] = one_in(8) ? -step : step;
    step = step * std::max<Int>(extents[axis], 1) + (one_in(4) ? random_in(1, 3) : 0);
  }
  return strides;
}

#ifdef _WIN32
GuardedPages::GuardedPages(Int least_bytes) {
  const Int page = 4096;
  bytes = (least_bytes + page - 1) / page * page;
  void* const start = VirtualAlloc(nullptr, bytes + 2 * page, MEM_RESERVE, PAGE_NOACCESS);
  CHECK(start != nullptr);
  mapping.reset(static_cast<char*>(start), [](char* all) { VirtualFree(all, 0, MEM_RELEASE); });
  first = mapping.get() + page;
  if (bytes) CHECK(VirtualAlloc(first, bytes, MEM_COMMIT, PAGE_READWRITE) != nullptr);
}
#else
GuardedPages::GuardedPages(Int least_bytes) {
  const Int page = sysconf(_SC_PAGESIZE);
  bytes = (least_bytes + page - 1) / page * page;
  const Int mapped = bytes + 2 * page;
  void* const start = mmap(nullptr, mapped, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  CHECK(start != MAP_FAILED);
  mapping.reset(static_cast<char*>(start), [=](char* all) { munmap(all, mapped); });
  first = mapping.get() + page;
  CHECK(mprotect(first, bytes, PROT_READ | PROT_WRITE) == 0);
}
#endif

Array::Array(tilemul_dtype type, Sizes shape, Sizes spacing)
    : dtype(type), extents(std::move(shape)), strides(std::move(spacing)) {
  std::vector<Sizes> tables;
  for (std::size_t i = 0; i < extents.size(); ++i) tables.push_back(steps(extents[i], strides[i]));
  allocate(tables);
}

Array::Array(tilemul_dtype type, const std::vector<Sizes>& tables) : dtype(type) {
  for (const Sizes& table : tables) extents.push_back(Int(table.size()));
  allocate(tables);
}

void Array::allocate(const std::vector<Sizes>& tables) {
  const Int element = bytes_of(dtype);
  offsets_ = {0};
  for (const Sizes& table : tables) {
    for (Int outer : std::exchange(offsets_, {})) {
      for (Int inner : table) offsets_.push_back(outer + inner * element);
    }
  }
  if (offsets_.empty()) return;
  const auto [least, most] = std::minmax_element(offsets_.begin(), offsets_.end());
  const Int span = *most - *least + element;
  pages_ = GuardedPages(span + 1);
  // Against either guard page, or unaligned.
  data_ = pages_.first - *least + one_of<Int>({0, pages_.bytes - span, pages_.bytes - span, 1});

  // Elements that share an address share a value.
  Numbers by_address(span / element);
  for (Int offset : offsets_) by_address[(offset - *least) / element] = random_value(dtype);
  for (Int offset : offsets_) values.push_back(by_address[(offset - *least) / element]);
  write_values();
}

const tilemul_tensor* Array::tensor() const {
  return &(
      tensor_ = {dtype, std::int32_t(extents.size()), extents.data(), strides.data(), conjugate});
}

Numbers Array::as_read() const {
  Numbers numbers = values;
  for (Number& number : numbers) number = conjugate ? number.conjugate() : number;
  return numbers;
}

void Array::poison() const { std::fill_n(pages_.first, pages_.bytes, kPoison); }

void Array::write_values() const {
  poison();
  for (std::size_t i = 0; i < values.size(); ++i) encode(dtype, values[i], data_ + offsets_[i]);
}

void Array::expect(const Numbers& numbers) const {
  CHECK(numbers.size() == offsets_.size());
  const Int element = bytes_of(dtype);
  for (std::size_t i = 0; i < numbers.size(); ++i) {
    char expected[16], *const found = data_ + offsets_[i];
    encode(dtype, numbers[i], expected);
    if (std::memcmp(found, expected, element) != 0) drop_sign_of_zero(dtype, found);
    if (std::memcmp(found, expected, element) != 0) FAIL("element ", i, " is wrong");
    std::fill_n(found, element, kPoison);
  }
  if (!pages_.first) return;
  CHECK(pages_.first[0] == kPoison);
  CHECK(std::memcmp(pages_.first, pages_.first + 1, pages_.bytes - 1) == 0);
}
