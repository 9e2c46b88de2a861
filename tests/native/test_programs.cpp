// Random graphs of products of square matrices, against the same steps taken one by one; and steps
// that have many inputs, several outputs and a workspace.
#include <numeric>
#include <stdexcept>

#include "fake_openmp.h"
#include "graph/program.h"
#include "ops/gemm/gemm.h"
#include "plan/planner.h"
#include "reference.h"

using namespace tilemul;

namespace {

constexpr int kInputs = 4;

SharedOperation square_product(Int side) {
  const Ints shape{side, side}, strides{8 * side, 8};
  const Format format{DType::int64};  // wraps, and so stays exact in a chain of any length
  const Contraction contraction{
      {{{0, 2}, shape, strides}, {{2, 1}, shape, strides}, {{0, 1}, shape, strides}},
      {{format, format, format}, format.type}};
  return std::make_shared<Gemm>(best_plan(contraction.problem(), isa()), 4);
}

struct alignas(64) Line {
  char bytes[64];
};

void expect_random_program(Int side, Int temporaries) {
  const Sizes shape{side, side};
  std::vector<Array> arrays;  // the inputs, then the result
  std::vector<Numbers> buffers;
  for (int i = 0; i <= kInputs; ++i) {
    buffers.push_back(arrays.emplace_back(TILEMUL_INT64, shape, row_major(shape)).values);
  }
  const SharedOperation product = square_product(side);
  std::vector<Step> steps;
  const auto add_step = [&](Int left, Int right, Int writes, std::vector<Int> after) {
    Numbers sums =
        contract({"ik", shape, buffers[left]}, {"kj", shape, buffers[right]}, "ij", shape);
    steps.push_back({product, {left, right}, writes, kOne, kZero, after});
    if (writes == kInputs) {
      for (Int i = 0; i < side * side; ++i) buffers[writes][i] = buffers[writes][i] + sums[i];
    } else {
      buffers.push_back(sums);
    }
  };
  const auto readable = [&] {
    const Int buffer = one_in(2) ? 0 : random_in(0, Int(buffers.size()) - 1);
    return buffer <= kInputs ? random_in(0, kInputs - 1) : buffer;
  };
  std::vector<Int> last_to_add;
  for (Int t = 0; t < temporaries; ++t) {
    const Int left = readable(), right = readable();
    add_step(left, right, Int(buffers.size()), {});
    if (!one_in(3) && t + 1 < temporaries) continue;
    add_step(Int(buffers.size()) - 1, readable(), kInputs, last_to_add);
    last_to_add = {Int(steps.size()) - 1};
  }

  const Program program(kInputs, Sizes(temporaries, 8 * side * side), steps);
  std::vector<Line> workspace(program.workspace_bytes / 64 + 1);
  std::vector<char*> data;
  for (const Array& array : arrays) data.push_back(array.data());
  for (OpenMpParallel openmp : {OpenMpParallel{}, fake_openmp}) {
    for (int threads : {1, 2, 4}) {
      const OnOpenMp borrowed(openmp, threads);
      arrays[kInputs].write_values();
      program.run({data.data(), data[kInputs], kOne, kOne, workspace[0].bytes, threads});
      arrays[kInputs].expect(buffers[kInputs]);
    }
  }
}

// Of one Int each: `out` gets the sum of the inputs, and the extra outputs their least and
// greatest. It writes all of its workspace before it reads an input, and reads it back after the
// outputs.
struct Statistics : Operation {
  explicit Statistics(int inputs) {
    input_count = inputs, extra_output_count = 2;
    workspace_bytes = 8 * inputs, cycles = 30000;
  }
  void run(const Arguments& arguments) const override {
    const auto at = [](char* data) { return reinterpret_cast<Int*>(data); };
    Int *const copies = at(arguments.workspace), *const end = copies + input_count;
    std::fill(copies, end, -1);
    for (int i = 0; i < input_count; ++i) copies[i] = *at(arguments.inputs[i]);
    *at(arguments.extra_outputs[0]) = *std::min_element(copies, end);
    *at(arguments.extra_outputs[1]) = *std::max_element(copies, end);
    *at(arguments.out) = std::accumulate(copies, end, Int{0});
  }
  std::string describe() const override { return "statistics"; }
};

}  // namespace

TEST(small_steps_side_by_side) {
  for (int round = 0; round < 12; ++round) expect_random_program(random_in(16, 30), 25);
}

TEST(large_steps_in_turn) { expect_random_program(90, 4); }

TEST(a_chain_recycles_its_temporaries) {
  const SharedOperation product = square_product(8);
  std::vector<Step> steps;
  for (Int i = 0; i < 20; ++i)
    steps.push_back({product, {0, i ? i + 1 : 0}, i + 2, kOne, kZero, {}});
  CHECK(Program(1, Sizes(20, 512), steps).workspace_bytes == 2 * 512);
}

TEST(steps_have_many_inputs_several_outputs_and_a_workspace) {
  // Buffers 0 to 39 are the inputs, 40 to 42 the outputs, and 43 to 48 temporaries.
  const auto of_20 = std::make_shared<Statistics>(20), of_4 = std::make_shared<Statistics>(4);
  const Sizes all = steps(40);
  const auto inner = std::make_shared<Program>(
      40, Sizes(6, 8),
      std::vector<Step>{{of_20, {all.begin(), all.begin() + 20}, 43, kOne, kZero, {}, {}, {44, 45}},
                        {of_20, {all.begin() + 20, all.end()}, 46, kOne, kZero, {}, {}, {47, 48}},
                        {of_4, {44, 45, 47, 48}, 40, kOne, kZero, {}, {}, {41, 42}}},
      2);
  CHECK(inner->waves().size() == 2);
  const Program outer(40, {}, {{inner, all, 40, kOne, kZero, {}, {}, {42, 41}}}, 2);
  std::vector<Line> workspace(outer.workspace_bytes / 64);
  for (int threads : {1, 3}) {
    Sizes numbers = steps(43, 3);
    std::vector<char*> data;
    for (Int& number : numbers) data.push_back(reinterpret_cast<char*>(&number));
    outer.run({data.data(), data[40], kOne, kZero, workspace[0].bytes, threads, &data[41]});
    CHECK(Sizes(numbers.begin() + 40, numbers.end()) == Sizes{0 + 57 + 60 + 117, 117, 0});
  }
}

TEST(a_step_must_name_all_of_its_outputs) {
  const Step step{std::make_shared<Statistics>(1), {0}, 1, kOne, kZero, {}, {}, {2}};
  CHECK_THROWS_AS(Program(1, Sizes(2, 8), {step}), std::invalid_argument);
}

TEST(a_temporary_that_is_written_in_parts_stays_whole) {
  // Buffers 0 to 2 are the inputs, and 3 the result. The steps fill the three parts of temporary 4
  // one after another, while temporaries 5 to 8 come and go.
  const auto of_1 = std::make_shared<Statistics>(1), of_3 = std::make_shared<Statistics>(3);
  const Program program(3, {24, 8, 8, 8, 8},
                        {{of_1, {0}, 4, kOne, kZero, {}, {0, 0, 0, 0}, {5, 5}},
                         {of_1, {1}, 6, kOne, kZero, {0}, {}, {7, 7}},
                         {of_1, {6}, 8, kOne, kZero, {}, {0, 0, 8, 0}, {4, 8}},
                         {of_1, {2}, 4, kOne, kZero, {}, {0, 16, 0, 0}, {8, 8}},
                         {of_3, {4, 4, 4}, 0, kOne, kZero, {}, {0, 8, 16, 0, 0, 0}, {1, 3}}});
  std::vector<Line> workspace(program.workspace_bytes / 64);
  Sizes numbers{100, 20, 3, 0};
  std::vector<char*> data;
  for (Int& number : numbers) data.push_back(reinterpret_cast<char*>(&number));
  program.run({data.data(), data[3], kOne, kZero, workspace[0].bytes});
  CHECK(numbers == Sizes{123, 3, 3, 100});
  // Its `out` is an extra output of the last step, and so cannot be scaled.
  CHECK_THROWS_AS(program.run({data.data(), data[3], kOne, kOne, workspace[0].bytes}),
                  std::invalid_argument);
}
