#include "engine/tensors.h"

#include <cstdlib>
#include <cstring>

#include "platform/memory.h"
#include "threads/openmp.h"

namespace tilemul {
namespace {

using namespace nb::literals;

// What we use of DLPack's C interface, in the layout that its version 1 fixes.
struct DlTensor {
  void* data;
  std::int32_t device_type, device_id, rank;
  std::uint8_t code, bits;
  std::uint16_t lanes;
  const Int *shape, *strides;
  std::uint64_t byte_offset;
};
struct DlExchange {
  std::uint32_t major, minor;
  void *previous, *allocate, *export_owned, *import_owned;
  int (*view)(void* object, DlTensor* out);
};
constexpr std::int32_t kDlCpu = 1, kDlCuda = 2, kDlRocm = 10;
constexpr std::uint8_t kDlComplex = 5;

constexpr Int kTensorTypes = Int{1} << 48;  // beyond the numbers of NumPy's types

nb::object interned(const char* name) { return checked(PyUnicode_InternFromString(name)); }

nb::object call_method(PyObject* object, const nb::object& name) {
  return checked(PyObject_VectorcallMethod(name.ptr(), &object, 1, nullptr));
}

bool is_true(const nb::object& function) {
  return checked(PyObject_CallNoArgs(function.ptr())).is(nb::handle(Py_True));
}

class TensorFrontEnd final : public FrontEnd {
 public:
  TensorFrontEnd(nb::handle torch, nb::handle exchange, OpenMpParallel runtime)
      : openmp(runtime),
        get_num_threads(torch.attr("get_num_threads")),
        is_grad_enabled(torch.attr("is_grad_enabled")),
        forward_ad_(torch.attr("autograd").attr("forward_ad").attr("__dict__")),
        mode_count_(torch.attr("_C").attr("_len_torch_dispatch_stack")),
        plain_types_{torch.attr("Tensor"), torch.attr("nn").attr("Parameter")},
        empty_strided_(torch.attr("empty_strided")),
        cpu_(torch.attr("device")("cpu")),
        keywords_(nb::make_tuple(interned("dtype"), interned("device"))) {
    for (const char* name :
         {"_is_torch_function_mode_enabled", "_are_functorch_transforms_active", "_is_tracing"}) {
      watchers_.push_back(torch.attr("_C").attr(name));
    }
    watchers_.push_back(torch.attr("_C").attr("_autograd").attr("_profiler_enabled"));
    for (int i = 0; i < kDTypes; ++i) dtypes_[i] = torch.attr(name_of(DType(i)));
    if (exchange.is_none()) return;
    const auto* table =
        static_cast<DlExchange*>(PyCapsule_GetPointer(exchange.ptr(), "dlpack_exchange_api"));
    if (!table) throw nb::python_error();
    if (table->major == 1) view_ = table->view;
  }

  bool is_watched() const {
    for (const nb::object& watcher : watchers_) {
      if (is_true(watcher)) return true;
    }
    PyObject* const dual_level = PyDict_GetItem(forward_ad_.ptr(), current_level_.ptr());
    if (!dual_level || PyLong_AsLong(dual_level) >= 0) return true;
    return PyLong_AsLong(checked(PyObject_CallNoArgs(mode_count_.ptr())).ptr()) > 0;
  }

  bool diverts() const override {
    const char* const backend = std::getenv("TILEMUL_TORCH_BACKEND");
    return backend && *backend && std::strcmp(backend, "auto") != 0;
  }

  bool has_plain_type(PyObject* object) const {
    const nb::handle type(reinterpret_cast<PyObject*>(Py_TYPE(object)));
    return type.is(plain_types_[0]) || type.is(plain_types_[1]);
  }

  bool read_plain(PyObject* object, Operand& operand) const {
    if (!has_plain_type(object)) return false;
    const auto says = [&](const nb::object& name) {
      return call_method(object, name).ptr() == Py_True;
    };
    try {
      bool may_be_complex;
      return read_geometry(object, operand, may_be_complex) && has_storage(operand) &&
             !says(is_neg_) && !(may_be_complex && says(is_conj_));
    } catch (const nb::python_error& error) {
      // It is sparse, nested, meta, or has escaped from a functorch transform.
      if (!error.matches(PyExc_Exception)) throw;
      return false;
    }
  }

  bool requires_grad(PyObject* object) const {
    return checked(PyObject_GetAttr(object, requires_grad_.ptr())).ptr() == Py_True;
  }

  void read(PyObject* object, Operand& operand, nb::object&) const override {
    read_out(object, operand);
  }

  void read_out(PyObject* object, Operand& operand) const override {
    bool may_be_complex;
    if (!nb::isinstance(object, plain_types_[0]) ||
        !read_geometry(object, operand, may_be_complex)) {
      throw nb::type_error("expected a tensor on the CPU or a GPU");
    }
    if (has_storage(operand)) return;
    PyErr_Format(PyExc_ValueError, "a tensor of shape %R has had its storage freed",
                 tuple_of(operand.shape).ptr());
    throw nb::python_error();
  }

  nb::object allocate(const Result& result, char*& data) const override {
    Ints strides = result.strides;
    for (Int& stride : strides) stride >>= __builtin_ctz(size_of(result.type));
    const nb::tuple sizes = tuple_of(result.shape), steps = tuple_of(strides);
    PyObject* const arguments[] = {sizes.ptr(), steps.ptr(), dtypes_[int(result.type)].ptr(),
                                   cpu_.ptr()};
    nb::object tensor =
        checked(PyObject_Vectorcall(empty_strided_.ptr(), arguments, 2, keywords_.ptr()));
    data = address_of(tensor.ptr());
    Int bytes = size_of(result.type);
    for (Int extent : result.shape) bytes *= extent;
    prefer_huge_pages(data, bytes);
    return tensor;
  }

  nb::object copy(PyObject* object) const override { return nb::handle(object).attr("clone")(); }
  void assign(PyObject* to, PyObject* from) const override {
    nb::handle(to).attr("copy_")(nb::handle(from));
  }

  const OpenMpParallel openmp;
  const nb::object get_num_threads, is_grad_enabled;

 private:
  char* address_of(PyObject* object) const {
    return static_cast<char*>(PyLong_AsVoidPtr(call_method(object, data_ptr_).ptr()));
  }

  // Returns whether it is on the CPU or a GPU.
  bool read_geometry(PyObject* object, Operand& operand, bool& may_be_complex) const {
    operand.object = object;
    const nb::handle tensor(object);
    if (view_) {
      DlTensor view;
      if (view_(object, &view) != 0) throw nb::python_error();
      const bool is_on_gpu = view.device_type == kDlCuda || view.device_type == kDlRocm;
      if (view.device_type != kDlCpu && !is_on_gpu) return false;
      operand.gpu = is_on_gpu ? 1 + view.device_id : 0;
      operand.data = static_cast<char*>(view.data) + view.byte_offset;
      operand.type = kTensorTypes + (view.lanes << 16 | view.code << 8 | view.bits);
      operand.item_bytes = view.bits * view.lanes / 8;
      operand.shape.resize(view.rank), operand.strides.resize(view.rank);
      for (int i = 0; i < view.rank; ++i)
        operand.shape[i] = view.shape[i], operand.strides[i] = view.strides[i];
      may_be_complex = view.code == kDlComplex;
    } else {  // older versions of PyTorch lack DLPack's C interface
      const bool is_on_cpu = tensor.attr("is_cpu").ptr() == Py_True;
      if (!is_on_cpu && tensor.attr("is_cuda").ptr() != Py_True) return false;
      operand.gpu = is_on_cpu ? 0 : 1 + nb::cast<int>(tensor.attr("get_device")());
      const nb::object dtype = tensor.attr("dtype");
      operand.data = address_of(object);
      operand.type = kTensorTypes + reinterpret_cast<Int>(dtype.ptr());
      operand.item_bytes = nb::cast<Int>(dtype.attr("itemsize"));
      operand.shape = shape_of(tensor);
      operand.strides = ints_of(tensor.attr("stride")());
      may_be_complex = true;
    }
    for (Int& stride : operand.strides) stride *= operand.item_bytes;
    return true;
  }

  // Sharded training frees a tensor's storage, and leaves its offset for an address.
  bool has_storage(const Operand& operand) const {
    constexpr std::uint64_t kBeyondAnyOffset = std::uint64_t{1} << 44;
    if (reinterpret_cast<std::uint64_t>(operand.data) > kBeyondAnyOffset ||
        operand.shape.contains(0))
      return true;
    const nb::object storage = call_method(operand.object, untyped_storage_);
    return operand.data && PyLong_AsLongLong(call_method(storage.ptr(), nbytes_).ptr()) > 0;
  }

  const nb::object forward_ad_, mode_count_, plain_types_[2], empty_strided_, cpu_, keywords_;
  std::vector<nb::object> watchers_;
  nb::object dtypes_[kDTypes];
  int (*view_)(void*, DlTensor*) = nullptr;
  const nb::object is_neg_ = interned("is_neg"), is_conj_ = interned("is_conj"),
                   requires_grad_ = interned("requires_grad"), data_ptr_ = interned("data_ptr"),
                   untyped_storage_ = interned("untyped_storage"), nbytes_ = interned("nbytes"),
                   current_level_ = interned("_current_level");
};

const TensorFrontEnd* the_front_end = nullptr;  // never freed: it may outlive the interpreter

const TensorFrontEnd& front_end() {
  if (!the_front_end) throw std::logic_error("tilemul.torch has not been imported");
  return *the_front_end;
}

auto sizes_of(nb::handle tensor) {
  Operand operand;
  if (!front_end().read_plain(tensor.ptr(), operand) || operand.gpu || !operand.item_bytes)
    return tuple_of({0});
  Ints sizes{operand.type};
  for (Int extent : operand.shape) sizes.push_back(extent);
  for (Int stride : operand.strides) sizes.push_back(stride / operand.item_bytes);
  return tuple_of(sizes);
}

}  // namespace

const FrontEnd& tensor_front_end() { return front_end(); }
bool is_watched() { return front_end().is_watched(); }
bool has_plain_type(PyObject* object) { return front_end().has_plain_type(object); }
bool read_plain_tensor(PyObject* object, Operand& operand) {
  return front_end().read_plain(object, operand);
}

bool needs_gradient(const Operand* operands, std::size_t count) {
  const auto requires_grad = [](const Operand& operand) {
    return front_end().requires_grad(operand.object);
  };
  return is_true(front_end().is_grad_enabled) &&
         std::any_of(operands, operands + count, requires_grad);
}

OnTorchThreads::OnTorchThreads() {
  const long threads =
      PyLong_AsLong(checked(PyObject_CallNoArgs(front_end().get_num_threads.ptr())).ptr());
  outer_limit_ = borrow_openmp(front_end().openmp, static_cast<int>(threads));
}

void bind_tensors(nb::module_& module) {
  module.def(
      "introduce_torch",
      [](nb::handle torch, nb::handle exchange, const nb::bytes& library) {
        the_front_end = new TensorFrontEnd(torch, exchange, find_openmp(library.c_str()));
      },
      "torch"_a, "exchange"_a.none(), "library"_a);
  module.def("has_openmp", [] { return front_end().openmp != nullptr; });
  module.def(
      "sizes_of", sizes_of, "tensor"_a,
      "A number for its type, and then its shape and strides. The number is 0 unless it is a "
      "plain tensor on the CPU.");
  module.def("is_watched", is_watched);
  module.def("is_diverted", [] { return front_end().diverts(); });
  module.def(
      "on_torch_threads",
      [](nb::handle function) {
        const OnTorchThreads borrowed;
        return function();
      },
      nb::sig("def on_torch_threads(function: collections.abc.Callable[[], T], /) -> T"));
}

}  // namespace tilemul
