// The front end for PyTorch's tensors. It links nothing of PyTorch, but is handed its module.
#pragma once

#include "engine/front_end.h"
#include "threads/pool.h"

namespace tilemul {

// All of these throw std::logic_error until tilemul.torch is imported.
const FrontEnd& tensor_front_end();

// Whether a tracer, a mode, a transform or a profiler must see an operator in place of a bare call.
bool is_watched();

// Whether it is a Tensor or a Parameter, and of no subclass.
bool has_plain_type(PyObject* object);
// False, if the tensor needs more of PyTorch's dispatcher than autograd.
bool read_plain_tensor(PyObject* object, Operand& operand);
bool needs_gradient(const Operand* operands, std::size_t count);

// While one exists, this thread's products run on PyTorch's threads. Those spin after each of its
// calls, and beside our own they would halve our speed.
class OnTorchThreads {
 public:
  OnTorchThreads();
  ~OnTorchThreads() { borrow_openmp(nullptr, outer_limit_); }
  OnTorchThreads(const OnTorchThreads&) = delete;
  OnTorchThreads& operator=(const OnTorchThreads&) = delete;

 private:
  int outer_limit_;
};

}  // namespace tilemul
