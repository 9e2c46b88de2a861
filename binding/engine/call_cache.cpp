// The entry to every product: cache.arrays(out, alpha, beta, spec, *operands), and likewise for
// tensors. These are CPython's own methods, not nanobind's: 100 ns matter here.
//
// The spec is hashable, and spec.plan(out, *operands) checks the arguments. It returns a Call, or
// else a function of (out, alpha, beta, *operands). The cache keeps that for this spec and these
// types, shapes and strides, so that a repeated call runs no Python. If the Call has a replanner,
// calls of other sizes run none either. On a GPU it is always a function, which is also kept apart
// by each operand's device, and by whether the operand is aligned for vector loads.
#include <utility>

#include "base/cache.h"
#include "engine/gemm.h"
#include "engine/overlap.h"
#include "engine/replanner.h"
#include "engine/spec.h"
#include "engine/tensors.h"
#include "ops/gemm/gemm.h"
#include "ops/gemm/special_cases.h"
#include "plan/cost/thresholds.h"
#include "plan/planner.h"
#include "plan/rule.h"
#include "plan/shares.h"

namespace tilemul {
namespace {

constexpr std::size_t kLeadingArguments = 4;
constexpr std::uintptr_t kGpuVectorBytes = 16;

// `value` is a function, or else the Python object that owns what one of the pointers points to.
struct Entry {
  nb::object spec, value;
  const Call* call = nullptr;
  const GemmReplanner* gemm_replanner = nullptr;
  Replanner* replanner = nullptr;
};

struct CallCache {
  explicit CallCache(Int budget) : entries(std::max<Int>(budget, 0)) {}
  CallCache(const CallCache&) = delete;

  Cache<Entry> entries;
  RecentSpecs recent_specs;
  std::uint64_t epoch = 0;
};

std::uint64_t current_epoch = 0;  // caches from an earlier one are stale
PyObject* needs_gradient_mark = nullptr;

// Whether the operand is gapless in C order, and in Fortran order, as two bits.
Int orders_of(const Operand& operand) {
  if (operand.shape.contains(0)) return 3;
  const int rank = operand.shape.size();
  Int bits = 0;
  for (bool is_fortran : {false, true}) {
    Int bytes = operand.item_bytes;
    bool is_gapless = true;
    for (int j = 0; j < rank; ++j) {
      const int i = is_fortran ? j : rank - 1 - j;
      is_gapless &= operand.shape[i] == 1 || operand.strides[i] == bytes;
      bytes *= operand.shape[i];
    }
    bits |= is_gapless << is_fortran;
  }
  return bits;
}

// One call on its way through the cache.
class Lookup {
 public:
  Lookup(CallCache& cache, PyObject* spec, const Passed& passed)
      : entries_(cache.entries),
        hashed_(cache.recent_specs.find(spec)),
        spec_(hashed_.spec.ptr()),
        passed_(passed),
        is_diverted_(passed.front_end.diverts()) {
    if (std::exchange(cache.epoch, current_epoch) != current_epoch) entries_.clear();
  }

  nb::object run() {
    build_key(exact_, available_threads(), [&](const Operand& operand) {
      for (int i = 0; i < operand.shape.size(); ++i)
        exact_.add(operand.shape[i]), exact_.add(operand.strides[i]);
    });
    if (const Entry entry = find(exact_); entry.value.is_valid()) return run_entry(entry);

    entries_.expect_miss(exact_);
    Signature of_any_size;
    build_key(of_any_size, 0, [&](const Operand& operand) { of_any_size.add(orders_of(operand)); });
    const Entry resizable = find(of_any_size);
    if (resizable.replanner) {
      if (const auto call = resizable.replanner->call_for(exact_, passed_)) {
        if (resizable.replanner->sizes() == Replanner::Sizes::recurring) keep_if_it_recurs(*call);
        return tilemul::run(*call, passed_);
      }
    } else if (const GemmReplanner* const gemm = resizable.gemm_replanner) {
      Problem problem;
      Result result;
      if (gemm->make_problem(passed_, problem, result))
        return plan_and_run(problem, gemm->factors(), result);
    }

    const Entry planned = ask_spec();
    age_ = entries_.note_miss(exact_);
    const Call* const call = planned.call;
    if (call && !call->replanner.is_none() && !resizable.gemm_replanner)
      keep_replanner(of_any_size, *call);
    keep(exact_, planned, call ? sizeof(Call) + call->operation->table_bytes : kFunctionBytes);
    return run_entry(planned);
  }

 private:
  static constexpr Int kFunctionBytes = 4096;  // a guess at what its closure holds

  template <class AddSizes>
  void build_key(Signature& signature, Int threads, AddSizes add_sizes) const {
    signature.add(hashed_.hash ^ reinterpret_cast<Int>(Py_TYPE(spec_)));
    signature.add(threads << 32 | Int(passed_.count) << 1 | (passed_.out != nullptr));
    const auto add = [&](const Operand& operand) {
      signature.add(operand.type * 256 + operand.shape.size());
      if (operand.gpu || is_diverted_) {  // negative, and so unlike any extent
        const bool is_aligned = std::uintptr_t(operand.data) % kGpuVectorBytes == 0;
        signature.add(~Int{operand.gpu * 2 + is_aligned});
      }
      add_sizes(operand);
    };
    std::for_each(passed_.inputs, passed_.inputs + passed_.count, add);
    if (passed_.out) add(*passed_.out);
  }

  // Specs that only hash alike, as -1 and -2 do, lengthen the signature until it is their own.
  Entry find(Signature& signature) const {
    for (; hashed_.hash != -1; signature.add(0)) {
      const Entry* const found = entries_.find(signature);
      if (!found) break;
      Entry entry = *found;  // comparing may run Python, which may evict it
      if (Py_TYPE(entry.spec.ptr()) != Py_TYPE(spec_)) continue;
      const int is_same = PyObject_RichCompareBool(entry.spec.ptr(), spec_, Py_EQ);
      if (is_same < 0) throw nb::python_error();
      if (is_same) return entry;
    }
    return {};
  }

  void keep(const Signature& signature, Entry entry, Int bytes) {
    if (hashed_.hash != -1)
      entries_.insert(signature, std::move(entry), bytes, age_ != Cache<Entry>::kNever);
  }

  void keep_call(const Call& call) {
    const nb::object kept = nb::cast(call, nb::rv_policy::copy);
    keep(exact_, {hashed_.spec, kept, nb::inst_ptr<Call>(kept)},
         sizeof(Call) + call.operation->table_bytes);
  }

  void keep_if_it_recurs(const Call& call) {
    age_ = entries_.note_miss(exact_);
    if (age_ != Cache<Entry>::kNever) keep_call(call);
  }

  void keep_replanner(const Signature& signature, const Call& call) {
    Entry entry{hashed_.spec, call.replanner};
    if (nb::try_cast(call.replanner, entry.replanner))
      return keep(signature, entry, sizeof(Replanner) + call.operation->table_bytes);
    entry.gemm_replanner = &nb::cast<const GemmReplanner&>(call.replanner);
    keep(signature, entry, sizeof(GemmReplanner));
  }

  nb::object plan_and_run(const Problem& problem, int factors, const Result& result) {
    const std::optional<Plan> by_rule = plan_by_rule(problem, isa());
    age_ = entries_.note_miss(exact_);
    // A Gram matrix is mirrored from its first call on, so that every call gives the same bits.
    const bool may_be_gram = factors == 2 && passed_.inputs[0].data == passed_.inputs[1].data;
    if (by_rule && !Cache<Entry>::recurs_soon(age_) &&
        !(may_be_gram && may_be_symmetric(*by_rule))) {
      const int threads = threads_worth(by_rule->cycles / kColdPlanWorkFactor, available_threads());
      return tilemul::run(Gemm(*by_rule, threads, factors), result, passed_);
    }
    const auto product = make_gemm(problem, by_rule ? *by_rule : searched_plan(problem, isa()),
                                   available_threads(), factors);
    keep_call({product, result});
    return tilemul::run(*product, result, passed_);
  }

  // Calls function(*leading, *operands).
  nb::object call_python(PyObject* function, std::initializer_list<PyObject*> leading) const {
    Buffer<PyObject*, 16> arguments(leading.size() + passed_.count);
    PyObject** end = std::copy(leading.begin(), leading.end(), arguments.data());
    for (std::size_t i = 0; i < passed_.count; ++i) *end++ = passed_.inputs[i].object;
    return vectorcall(function, arguments.data(), end - arguments.data());
  }

  PyObject* out() const { return passed_.out ? passed_.out->object : Py_None; }

  Entry ask_spec() const {
    Entry entry{hashed_.spec, call_python(nb::getattr(spec_, "plan").ptr(), {out()})};
    if (!nb::isinstance<Call>(entry.value)) return entry;
    const Call* const call = nb::inst_ptr<Call>(entry.value);
    if (std::size_t(call->operation->input_count) != passed_.count) {
      throw nb::value_error("the call was planned for another number of operands");
    }
    std::for_each(passed_.inputs, passed_.inputs + passed_.count, check_in_host_memory);
    if (passed_.out) check_in_host_memory(*passed_.out);
    entry.call = call;
    return entry;
  }

  nb::object run_entry(const Entry& entry) const {
    if (entry.call) return tilemul::run(*entry.call, passed_);
    return call_python(entry.value.ptr(), {out(), passed_.alpha.ptr(), passed_.beta.ptr()});
  }

  Cache<Entry>& entries_;
  const HashedSpec hashed_;
  PyObject* const spec_;
  const Passed& passed_;
  const bool is_diverted_;
  Signature exact_;  // the key, with the sizes
  Int age_ = 0;      // how many misses ago these sizes missed before
};

// Where `out` overlaps an operand or itself, the product goes by way of a copy of it.
nb::object run_safely(CallCache& cache, PyObject* spec, const Passed& passed) {
  const Operand* const out = passed.out;
  const auto overlaps_out = [&](const Operand& input) {
    return !are_disjoint(*out, input) && passed.front_end.may_overlap(*out, input);
  };
  if (!out || !(overlaps_itself(*out) ||
                std::any_of(passed.inputs, passed.inputs + passed.count, overlaps_out))) {
    return Lookup(cache, spec, passed).run();
  }
  const nb::object copy = passed.front_end.copy(out->object);
  Operand separate;
  passed.front_end.read_out(copy.ptr(), separate);
  Passed detour = passed;
  detour.out = &separate;
  Lookup(cache, spec, detour).run();
  passed.front_end.assign(out->object, copy.ptr());
  return nb::borrow(out->object);
}

nb::object through(const FrontEnd& front_end, CallCache& cache, PyObject* const* args,
                   std::size_t count) {
  Buffer<Operand, 3> inputs(count);
  Buffer<nb::object, 3> converted(count);
  for (std::size_t i = 0; i < count; ++i)
    front_end.read(args[kLeadingArguments + i], inputs[i], converted[i]);
  Operand out;
  if (args[0] != Py_None) front_end.read_out(args[0], out);
  return run_safely(
      cache, args[3],
      {front_end, inputs.data(), count, args[0] == Py_None ? nullptr : &out, args[1], args[2]});
}

nb::object on_arrays(CallCache& cache, PyObject* const* args, std::size_t count) {
  return through(array_front_end(), cache, args, count);
}

// For an operator's kernel, which PyTorch has already dispatched to.
nb::object on_tensors(CallCache& cache, PyObject* const* args, std::size_t count) {
  const OnTorchThreads borrowed;
  return through(tensor_front_end(), cache, args, count);
}

// Bypasses PyTorch's dispatcher. Returns None if the call must go through it after all, and
// NEEDS_GRADIENT if only autograd has to see the call.
nb::object on_plain_tensors(CallCache& cache, PyObject* const* args, std::size_t count) {
  if (is_watched()) return nb::none();
  const bool has_out = args[0] != Py_None;
  Buffer<Operand, 4> operands(count + 1);
  for (std::size_t i = 0; i < count + has_out; ++i) {
    if (!read_plain_tensor(i < count ? args[kLeadingArguments + i] : args[0], operands[i]))
      return nb::none();
  }
  if (has_out && overlaps_itself(operands[count])) return nb::none();
  if (needs_gradient(operands.data(), count + has_out))
    return has_out ? nb::none() : nb::borrow(needs_gradient_mark);
  const OnTorchThreads borrowed;
  return run_safely(cache, args[3],
                    {tensor_front_end(), operands.data(), count,
                     has_out ? &operands[count] : nullptr, args[1], args[2]});
}

template <nb::object (*Method)(CallCache&, PyObject* const*, std::size_t)>
PyObject* enter(PyObject* self, PyObject* const* args, Py_ssize_t count) {
  try {
    if (std::size_t(count) < kLeadingArguments)
      throw nb::type_error("expected out, alpha, beta, spec and operands");
    return Method(*nb::inst_ptr<CallCache>(self), args, count - kLeadingArguments).release().ptr();
  } catch (nb::python_error& error) {
    error.restore();
  } catch (const nb::builtin_exception& error) {
    const bool is_type = error.type() == nb::exception_type::type_error;
    PyErr_SetString(is_type ? PyExc_TypeError : PyExc_ValueError, error.what());
  } catch (const std::invalid_argument& error) {
    PyErr_SetString(PyExc_ValueError, error.what());
  } catch (const std::out_of_range& error) {
    PyErr_SetString(PyExc_IndexError, error.what());
  } catch (const std::bad_alloc&) {
    PyErr_SetString(PyExc_MemoryError, "there is no memory for the product's scratch space");
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return nullptr;
}

template <nb::object (*Method)(CallCache&, PyObject* const*, std::size_t)>
PyMethodDef method(const char* name) {
  return {name, as_function<PyCFunction>(enter<Method>), METH_FASTCALL, nullptr};
}

}  // namespace

void bind_call_cache(nb::module_& module) {
  nb::class_<Replanner>(module, "Replanner");
  static PyMethodDef methods[] = {method<on_arrays>("arrays"),
                                  method<on_tensors>("tensors"),
                                  method<on_plain_tensors>("plain_tensors"),
                                  {}};
  static const PyType_Slot slots[] = {{Py_tp_methods, methods}, {}};
  nb::class_<CallCache>(module, "CallCache", nb::type_slots(slots)).def(nb::init<Int>());
  needs_gradient_mark = nb::module_::import_("builtins").attr("object")().release().ptr();
  module.attr("NEEDS_GRADIENT") = nb::handle(needs_gradient_mark);
  module.def("forget_calls", [] { ++current_epoch; });
}

}  // namespace tilemul
