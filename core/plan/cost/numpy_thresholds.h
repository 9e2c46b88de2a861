// The sizes from which tilemul beats NumPy, even on a shape that it has to plan first. Planning
// takes about a microsecond for a small matrix product, 10 to 50 for any other, and hundreds for
// several steps. They were set by hand, from timings of both over types, strides and new shapes,
// and benchmarks/stand_ins.py checks them. binding/numpy_hooks/decide_by_size.cpp applies them.
#pragma once

namespace tilemul {

// In terms (multiply-adds), by what NumPy would run. First, the BLAS.
constexpr double kTermsToBeatGemm = 1 << 21;
constexpr double kTermsToBeatSmallGemm = 15 << 16;    // where we plan by rule, without a search
constexpr double kTermsToBeatRowMajorGemm = 1 << 18;  // and the rule has no layout to choose
constexpr double kTermsToBeatGemv = 1 << 22;          // which runs at the caches' speed, as we do
constexpr double kTermsToBeatDot = 1 << 20;
constexpr double kTermsToBeatCopyingGemv = 1 << 18;  // NumPy casts or gathers the matrix first
constexpr double kRealTermsPerComplexTerm = 4;

// NumPy's own loops.
constexpr double kTermsToBeatLoops = 1 << 15;
constexpr double kTermsToBeatVectorLoops = 1 << 17;  // on integers, or where nothing is read twice
constexpr double kTermsToBeatHalfLoops = 1 << 13;    // on float16 or bfloat16; the lowest of all
constexpr double kTermsToBeatSum = 1 << 19;          // an einsum of one operand

// An einsum that NumPy runs as one nest of loops, and we in several steps.
constexpr double kTermsToBeatLoopNest = 1 << 19;
constexpr double kTermsToBeatTwoOperandLoopNest = 1 << 23;
// The steps read each operand once more, for its magnitudes, and write intermediates. That takes so
// many terms for each element of the operands and the result.
constexpr double kTermsPerElementToBeatLoopNest = 4;

// Up to so many terms, NumPy spends longer in Python than tilemul does on the whole call.
constexpr double kTermsWithinTensordotOverhead = 1 << 12;
constexpr double kTermsWithinOptimizedEinsumOverhead = 1 << 14;
// To learn the layout of an optimized einsum's result, we run NumPy on two elements along each
// axis. The real call must have so many times the terms of that sample.
constexpr double kTermsPerSampledTerm = 16;

// In matrices of a stack: NumPy's call of the BLAS for each of them outweighs our one plan.
constexpr double kMatricesToBeatBlasCalls = 1 << 10;
constexpr double kMatricesToBeatBlasCallsWithCasts = 1 << 12;
// In elements that NumPy would gather before a GEMM.
constexpr double kElementsToBeatGathering = 1 << 16;
// In elements along one side of a matrix.
constexpr double kTinySide = 4, kNarrowSide = 16;
// In bytes of all operands: about half of L2, up to which plan/rule.cpp plans without a search.
constexpr double kMostBytesByRule = 256 << 10;

// SciPy's loops, in stored elements times vectors; and in products of two stored elements.
constexpr double kTermsToBeatSparseLoops = 1 << 14, kTermsToBeatSparseScatter = 1 << 15;
constexpr double kTermsToBeatSparseProduct = 1 << 15, kTermsPerRowToBeatSparseProduct = 2;
constexpr int kVectorsToBeatIntegerLoops = 4;

// Filters, in outputs times taps. NumPy has loops of its own for short ones, and else calls a dot
// product for each output. scipy.ndimage copies each line to a buffer and back.
constexpr double kMostTapsOfNumPysLoops = 11, kTermsToBeatShortFilter = 1 << 21;
constexpr double kTermsPerDotCall = 100, kTermsToBeatFilterOfDots = 1 << 21;
constexpr double kOutputsToBeatDots = 4;
constexpr double kTermsToBeatSciPysFilter = 1 << 17;
constexpr double kTermsPerImageElement = 8, kTermsToBeatImageFilter = 1 << 20;

// A call with fewer terms that goes to NumPy is too brief to time each time, for the report.
constexpr double kTermsWorthTiming = 1 << 20;

}  // namespace tilemul
