// The way into every product: cache(out, alpha, beta, options, *operands).
//
// It remembers what describe(options, out, *operands) returned for these options and these dtypes,
// shapes and strides, so that a repeated call runs no Python. That is a Call, or else a function
// (out, alpha, beta, *operands). Written on CPython's own interface: 100 ns matter here.
#include <cstring>
#include <unordered_map>
#include <vector>

#include "call.h"
#include "threads/pool.h"

namespace tilemul {
namespace {

constexpr std::size_t kMaxEntries = 4096;
constexpr Int kMaxBytes = 32 << 20;

struct Entry {
  std::vector<Int> key;
  nb::object options, described;
  const Call* call;  // within `described`, or null
};

struct CallCache {
  PyObject_HEAD vectorcallfunc vectorcall;
  PyObject* describe;
  std::unordered_map<std::uint64_t, Entry>* entries;
  Int bytes;
  std::uint64_t epoch;
};

std::uint64_t current_epoch = 0;  // caches from an earlier one are stale

void empty(CallCache& cache) {
  const auto old = std::move(*cache.entries);  // destructors may run Python, and so call back
  cache.entries->clear();
  cache.bytes = 0, cache.epoch = current_epoch;
}

Int* append_key(Int* key, PyArrayObject* array) {
  const PyArray_Descr* dtype = PyArray_DESCR(array);
  const int rank = PyArray_NDIM(array);
  *key++ = Int{dtype->type_num} << 16 | dtype->byteorder << 8 | rank;
  for (int i = 0; i < rank; ++i) *key++ = PyArray_DIM(array, i), *key++ = PyArray_STRIDE(array, i);
  return key;
}

std::pair<const char*, const char*> span_of(PyArrayObject* array) {
  const char *low = PyArray_BYTES(array), *high = low + PyArray_ITEMSIZE(array);
  for (int i = 0; i < PyArray_NDIM(array); ++i) {
    if (PyArray_DIM(array, i) == 0) return {nullptr, nullptr};
    const npy_intp reach = PyArray_STRIDE(array, i) * (PyArray_DIM(array, i) - 1);
    (reach < 0 ? low : high) += reach;
  }
  return {low, high};
}

bool overlaps(PyArrayObject* out, PyArrayObject* const* inputs, std::size_t count) {
  const auto python = [](const char* name, auto... arrays) {
    const nb::object function = nb::module_::import_("tilemul._overlap").attr(name);
    return nb::cast<bool>(function(nb::handle(reinterpret_cast<PyObject*>(arrays))...));
  };
  const auto [low, high] = span_of(out);
  for (std::size_t i = 0; i < count; ++i) {
    const auto [other_low, other_high] = span_of(inputs[i]);
    if (low < other_high && other_low < high && python("overlap", out, inputs[i])) return true;
  }
  if (PyArray_IS_C_CONTIGUOUS(out) || PyArray_IS_F_CONTIGUOUS(out)) return false;
  return python("overlaps_itself", out);
}

nb::object dispatch(CallCache& cache, PyObject* const* args, PyArrayObject* out,
                    PyArrayObject* const* inputs, std::size_t count) {
  std::size_t words = 2 + (out ? 1 + 2 * PyArray_NDIM(out) : 0);
  for (std::size_t i = 0; i < count; ++i) words += 1 + 2 * PyArray_NDIM(inputs[i]);
  Buffer<Int, 128> key(words);
  Int* end = key.data();
  *end++ = available_threads(), *end++ = static_cast<Int>(count);
  for (std::size_t i = 0; i < count; ++i) end = append_key(end, inputs[i]);
  if (out) append_key(end, out);

  PyObject* const options = args[3];
  const Py_hash_t options_hash = PyObject_Hash(options);
  const bool can_cache = options_hash != -1;
  if (!can_cache) PyErr_Clear();  // describing them names the option that is wrong
  std::uint64_t hash = options_hash;
  for (std::size_t i = 0; i < words; ++i)
    hash = ((hash << 7 | hash >> 57) ^ key.data()[i]) * 0x9e3779b97f4a7c15u;

  if (cache.epoch != current_epoch) empty(cache);
  nb::object described;
  const Call* call = nullptr;
  if (const auto found = cache.entries->find(hash); can_cache && found != cache.entries->end()) {
    const Entry& entry = found->second;
    if (entry.key.size() == words && std::memcmp(entry.key.data(), key.data(), words * 8) == 0) {
      described = entry.described, call = entry.call;
      const nb::object known = entry.options;  // comparing may run Python, which may evict it
      const int is_same = PyObject_RichCompareBool(known.ptr(), options, Py_EQ);
      if (is_same < 0) throw nb::python_error();
      if (!is_same) described.reset();
    }
  }

  Buffer<PyObject*, 16> buffer(count + 3);
  PyObject** const forwarded = buffer.data();
  PyObject* const out_object = out ? reinterpret_cast<PyObject*>(out) : Py_None;
  std::memcpy(forwarded + 3, inputs, count * sizeof(PyObject*));
  if (!described.is_valid()) {
    forwarded[1] = options, forwarded[2] = out_object;
    described = checked(PyObject_Vectorcall(cache.describe, forwarded + 1, count + 2, nullptr));
    call = nb::isinstance<Call>(described) ? nb::inst_ptr<Call>(described) : nullptr;
    if (call && std::size_t(call->operation->input_count) != count) {
      throw nb::value_error("the call was planned for another number of operands");
    }
    if (cache.entries->size() >= kMaxEntries || cache.bytes > kMaxBytes) empty(cache);
    if (can_cache) {
      Entry entry{{key.data(), key.data() + words}, nb::borrow(options), described, call};
      std::swap((*cache.entries)[hash], entry);
      cache.bytes += words * 8 + (call ? sizeof(Call) + call->operation->table_bytes : 0);
    }
  }
  if (call) return call->run(inputs, out, args[1], args[2]);
  forwarded[0] = out_object, forwarded[1] = args[1], forwarded[2] = args[2];
  return checked(PyObject_Vectorcall(described.ptr(), forwarded, count + 3, nullptr));
}

nb::object call_through(CallCache& cache, PyObject* const* args, std::size_t arg_count) {
  if (arg_count < 4) throw nb::type_error("expected out, alpha, beta, options and operands");
  const std::size_t count = arg_count - 4;
  Buffer<PyArrayObject*, 16> buffer(count);
  PyArrayObject** const inputs = buffer.data();
  std::vector<nb::object> converted;
  for (std::size_t i = 0; i < count; ++i) {
    PyObject* operand = args[4 + i];
    if (!PyArray_CheckExact(operand)) {
      operand =
          converted.emplace_back(checked(PyArray_FROM_OF(operand, NPY_ARRAY_ENSUREARRAY))).ptr();
    }
    inputs[i] = reinterpret_cast<PyArrayObject*>(operand);
  }
  if (args[0] == Py_None) return dispatch(cache, args, nullptr, inputs, count);

  if (!PyArray_Check(args[0])) {
    throw nb::type_error(
        (std::string("out must be a NumPy array, not ") + Py_TYPE(args[0])->tp_name).c_str());
  }
  PyArrayObject* const out = as_array(args[0]);
  if (!PyArray_ISWRITEABLE(out)) throw nb::value_error("out is read-only");
  if (!overlaps(out, inputs, count)) return dispatch(cache, args, out, inputs, count);

  const nb::object copy = checked(PyArray_NewCopy(out, NPY_KEEPORDER));
  dispatch(cache, args, as_array(copy), inputs, count);
  if (PyArray_CopyInto(out, as_array(copy)) < 0) throw nb::python_error();
  return nb::borrow(args[0]);
}

PyObject* vectorcall(PyObject* self, PyObject* const* args, std::size_t flags, PyObject*) {
  try {
    return call_through(*reinterpret_cast<CallCache*>(self), args, PyVectorcall_NARGS(flags))
        .release()
        .ptr();
  } catch (nb::python_error& error) {
    error.restore();
  } catch (const nb::builtin_exception& error) {
    const bool is_type = error.type() == nb::exception_type::type_error;
    PyErr_SetString(is_type ? PyExc_TypeError : PyExc_ValueError, error.what());
  } catch (const std::bad_alloc&) {
    PyErr_SetString(PyExc_MemoryError, "there is no memory for the product's scratch space");
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return nullptr;
}

PyObject* create(PyTypeObject* type, PyObject* args, PyObject*) {
  PyObject* describe;
  if (!PyArg_ParseTuple(args, "O", &describe)) return nullptr;
  auto* cache = reinterpret_cast<CallCache*>(type->tp_alloc(type, 0));
  if (!cache) return nullptr;
  cache->vectorcall = vectorcall;
  cache->describe = Py_NewRef(describe);
  cache->entries = new (std::nothrow) std::unordered_map<std::uint64_t, Entry>;
  if (cache->entries) return reinterpret_cast<PyObject*>(cache);
  Py_DECREF(cache);
  return PyErr_NoMemory();
}

void destroy(PyObject* self) {
  auto* cache = reinterpret_cast<CallCache*>(self);
  delete cache->entries;
  Py_XDECREF(cache->describe);
  Py_TYPE(self)->tp_free(self);
}

PyObject* forget_all(PyObject*, PyObject*) {
  ++current_epoch;
  Py_RETURN_NONE;
}

}  // namespace

nb::object make_call_cache_type() {
  static PyMethodDef methods[] = {{"forget_all", forget_all, METH_NOARGS | METH_STATIC, nullptr},
                                  {}};
  static PyTypeObject type{};
  Py_SET_REFCNT(reinterpret_cast<PyObject*>(&type), 1);
  type.tp_name = "tilemul._native.CallCache";
  type.tp_basicsize = sizeof(CallCache);
  type.tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_VECTORCALL;
  type.tp_vectorcall_offset = offsetof(CallCache, vectorcall);
  type.tp_call = PyVectorcall_Call;
  type.tp_new = create;
  type.tp_dealloc = destroy;
  type.tp_methods = methods;
  if (PyType_Ready(&type) < 0) throw nb::python_error();
  return nb::borrow(reinterpret_cast<PyObject*>(&type));
}

}  // namespace tilemul
