// The plans of a list's products. Each thread remembers those that took a search.
#pragma once

#include "groups/list.h"
#include "run/product.h"

namespace tilemul {

Problem problem_of(const MatrixProduct& product);

// Its boxes are cut for so many threads, which does not change its sums.
std::shared_ptr<const Product> remembered_product(const MatrixProduct& product,
                                                  Int MatrixProduct::* varies, int threads);

}  // namespace tilemul
