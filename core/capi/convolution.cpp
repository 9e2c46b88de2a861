// Plans of convolutions.
#include "ops/gemm/convolution.h"

#include "capi/plan.h"
#include "threads/pool.h"

using namespace tilemul;

tilemul_status tilemul_plan_convolution(const tilemul_convolution_options* options,
                                        const tilemul_tensor* a, const tilemul_tensor* b,
                                        const tilemul_tensor* c, tilemul_plan** plan) {
  return deliver(plan, [&] {
    const tilemul_convolution_options given = options ? *options : tilemul_convolution_options{};
    Convolution convolution;
    convolution.types = read_types<tilemul_tensor>({a, b, c});
    const LabelledArray x = read_tensor(*a, A), w = read_tensor(*b, B), y = read_tensor(*c, C);
    if (a->rank < 3 || b->rank != a->rank || c->rank != a->rank) {
      refuse("a, b and c need one rank of at least 3, but have the extents ", x.shape, ", ",
             w.shape, " and ", y.shape);
    }
    convolution.x = {x.shape, x.strides}, convolution.w = {w.shape, w.strides};
    convolution.y = {y.shape, y.strides}, convolution.groups = given.groups ? given.groups : 1;
    for (int d = 0; d < a->rank - 2; ++d) {
      convolution.stride.push_back(given.stride ? given.stride[d] : 1);
      convolution.dilation.push_back(given.dilation ? given.dilation[d] : 1);
      convolution.padding.push_back(given.padding_before ? given.padding_before[d] : 0);
    }
    check_shapes(convolution);
    for (int d = 0, i = 2; i < a->rank; ++d, ++i) {
      const Int before = convolution.padding[d],
                after = given.padding_after ? given.padding_after[d] : 0;
      check_size(before, "padding_before"), check_size(after, "padding_after");
      if (after >= kMaxSpanBytes) refuse("padding_after is too large to address");
      const Int room = x.shape[i] + before + after - (w.shape[i] - 1) * convolution.dilation[d] - 1;
      if (w.shape[i] < 1 || room < 0)
        refuse("axis ", i, " of b has no taps, or spans more than a does with its padding");
      if (const Int extent = room / convolution.stride[d] + 1; y.shape[i] != extent)
        refuse("axis ", i, " of c has the extent ", y.shape[i], ", but needs ", extent);
    }
    return tilemul_plan{make_convolution(convolution, available_threads()),
                        convolution.types.result,
                        {is_empty(x), is_empty(w), is_empty(y)}};
  });
}
