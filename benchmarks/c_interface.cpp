// Times float32 products through offset tables beside the strided GEMM of the same sizes, and
// small GEMMs whose sizes change.
#include <tilemul.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <random>
#include <vector>

namespace {

using Table = std::vector<int64_t>;
constexpr tilemul_scalar kOne{1, 0}, kZero{0, 0};

void check(tilemul_status status) {
  if (status != TILEMUL_OK) std::puts(tilemul_last_error()), std::exit(EXIT_FAILURE);
}

Table table(int64_t count, int64_t step, bool is_shuffled) {
  static std::mt19937 random;
  Table offsets(count);
  for (int64_t i = 0; i < count; ++i) offsets[i] = i * step;
  if (is_shuffled) std::shuffle(offsets.begin(), offsets.end(), random);
  return offsets;
}

template <class Call>
double best_seconds(Call call, int calls) {
  double best = 1e9;
  for (double spent = 0; spent < 0.3;) {
    const auto start = std::chrono::steady_clock::now();
    for (int i = 0; i < calls; ++i) check(call());
    const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
    best = std::min(best, taken.count() / calls), spent += taken.count();
  }
  return best;
}

void compare(int64_t count, int64_t m, int64_t n, int64_t k) {
  std::vector<float> a(count * m * k, 1), b(count * k * n, 1), c(count * m * n);
  const auto report = [&](auto call) {
    const double flops = 2.0 * double(count * m * n * k);
    std::printf(" %9.1f", flops / best_seconds(call, flops < 1e5 ? 1000 : 1) / 1e9);
  };
  std::printf("%6d %5d %5d %5d", int(count), int(m), int(n), int(k));
  report([&] {
    return tilemul_gemm_batched(TILEMUL_FLOAT32, TILEMUL_ROW_MAJOR, TILEMUL_NO_TRANSPOSE,
                                TILEMUL_NO_TRANSPOSE, m, n, k, kOne, a.data(), k, m * k, b.data(),
                                n, k * n, kZero, c.data(), n, m * n, count);
  });
  for (int shuffled = 1; shuffled <= 3; ++shuffled) {
    std::vector<Table> tables;
    std::vector<tilemul_offsets> operands;
    tables.reserve(9);
    for (const auto& [rows, columns] : {std::pair(m, k), std::pair(k, n), std::pair(m, n)}) {
      operands.push_back({TILEMUL_FLOAT32,
                          tables.emplace_back(table(count, rows * columns, true)).data(),
                          tables.emplace_back(table(rows, columns, shuffled >= 2)).data(),
                          tables.emplace_back(table(columns, 1, shuffled >= 3)).data(), 0});
    }
    tilemul_plan* plan;
    check(tilemul_plan_offsets(count, m, n, k, &operands[0], &operands[1], &operands[2], &plan));
    report([&] { return tilemul_execute(plan, kOne, a.data(), b.data(), kZero, c.data()); });
    tilemul_plan_destroy(plan);
  }
  std::puts("");
}

// Cycles through `shapes` random sizes of at most `side`.
void change_sizes(int shapes, int side) {
  std::mt19937 random;
  std::vector<int64_t> sizes(3 * shapes);
  for (int64_t& size : sizes) size = 1 + random() % side;
  std::vector<float> a(side * side, 1), c(side * side);
  int next = 0;
  const auto call = [&] {
    const int64_t* const size = &sizes[3 * (next = (next + 1) % shapes)];
    return tilemul_gemm(TILEMUL_FLOAT32, TILEMUL_ROW_MAJOR, TILEMUL_NO_TRANSPOSE,
                        TILEMUL_NO_TRANSPOSE, size[0], size[1], size[2], kOne, a.data(), size[2],
                        a.data(), size[1], kZero, c.data(), size[1]);
  };
  std::printf("%5d shapes with sides to %d: %.2f microseconds a call\n", shapes, side,
              1e6 * best_seconds(call, 12000));
}

}  // namespace

int main() {
  std::puts("GFLOP/s; the last three columns shuffle more and more of every operand's tables");
  std::puts(" count     m     n     k   strided     batch    + rows + columns");
  compare(1, 2048, 2048, 2048);
  compare(1, 512, 512, 512);
  compare(64, 128, 128, 128);
  compare(1000, 32, 32, 32);
  compare(10000, 8, 8, 8);
  compare(50000, 4, 4, 4);
  compare(1, 2048, 1, 2048);
  compare(1, 4, 4, 4);
  for (int shapes : {100, 12000}) change_sizes(shapes, 32);
}
