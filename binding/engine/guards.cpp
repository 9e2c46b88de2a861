// The guards of a fused block on Python's objects. There are some hundreds, and the last block's
// weights have driven all that they read out of the caches. Here all of that is prefetched at once;
// in Python's interpreter the misses would come one by one, and take longer than the block.
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <unordered_map>

#include "engine/tensors.h"

namespace tilemul {
namespace {

using namespace nb::literals;

// The first four give a value, and the others hold or fail.
enum class Check { dictionary, item, attribute, length, is, type, equal, lacks, entry, empty };

// It reads registers. An `entry` holds if a[b] is c, and a constant for "absent" is null.
struct GuardStep {
  Check check;
  int a, b, c;
};
using PyGuardStep = std::tuple<Check, int, int, int>;

PyObject* item_of(PyObject* container, PyObject* key) {
  if (!PyDict_CheckExact(container)) return PyObject_GetItem(container, key);
  return Py_XNewRef(PyDict_GetItemWithError(container, key));
}

// Python gives a class another version whenever it is changed. It is 0 if unknown, as it always is
// under the stable ABI.
const unsigned& version_of([[maybe_unused]] PyObject* type) {
#ifdef Py_LIMITED_API
  static const unsigned unknown = 0;
  return unknown;
#else
  return as_type(type)->tp_version_tag;
#endif
}

// Addresses that are only prefetched, and so may have been freed.
using Footprint = std::vector<const char*>;

// The cache lines that a guard or the call will probably read, if they look at this object.
void add_lines(PyObject* object, Footprint& lines) {
  const auto add = [&](const void* start, Py_ssize_t bytes) {
    for (Py_ssize_t i = 0; start && i < bytes; i += 64)
      lines.push_back(static_cast<const char*>(start) + i);
  };
  constexpr Py_ssize_t kHeaderBytes = 96, kEntryBytes = 24, kMostEntries = 32, kBodyBytes = 256;
  add(reinterpret_cast<const char*>(object) - 32, kHeaderBytes);  // its dictionary lies before it
  if (PyDict_Check(object)) {
    const Py_ssize_t entries = PyDict_Size(object);
    if (entries == 0 || entries > kMostEntries) return;
    // Its last two words point to its keys and values. If a later Python moves them, only the
    // prefetching is lost.
    static const auto words = nb::cast<std::size_t>(nb::dict().type().attr("__basicsize__")) / 8;
    const auto* const end = reinterpret_cast<const char* const*>(object) + words;
    add(end[-2], kHeaderBytes + kEntryBytes * entries);
    add(end[-1], entries * sizeof(PyObject*));
  } else if (has_plain_type(object)) {
    add(*reinterpret_cast<char* const*>(object + 1), kBodyBytes);  // what its first word points to
  }
}

class Guards {
 public:
  // The registers are the constants, the three arguments, and then the steps' values in order.
  // `class_entries` are `entry` steps on constant classes.
  Guards(const nb::tuple& constants, nb::handle absent, const std::vector<PyGuardStep>& steps,
         const std::vector<PyGuardStep>& class_entries, std::vector<int> distinct,
         std::vector<int> results)
      : owners_(constants), distinct_(std::move(distinct)), results_(std::move(results)) {
    for (nb::handle each : constants) constants_.push_back(each.is(absent) ? nullptr : each.ptr());
    registers_ = int(constants_.size()) + kArguments;
    const auto check_register = [&](int index, int end, bool may_be_absent = false) {
      const bool is_absent = index >= 0 && index < int(constants_.size()) && !constants_[index];
      if (index < 0 || index >= end || (is_absent && !may_be_absent))
        throw nb::value_error("a guard reads a register that holds nothing");
    };
    const auto checked_step = [&](const PyGuardStep& given, int end) {
      const auto [check, a, b, c] = given;
      check_register(a, end), check_register(b, end), check_register(c, end, true);
      return GuardStep{check, a, b, c};
    };
    for (const PyGuardStep& given : class_entries) {
      const GuardStep step = checked_step(given, int(constants_.size()));
      if (!PyType_Check(constants_[step.a])) throw nb::type_error("expected a class");
      PyObject* const type = constants_[step.a];
      if (PyType_HasFeature(as_type(type), Py_TPFLAGS_IMMUTABLETYPE)) continue;
      if (classes_.empty() || classes_.back().type != type) {
        // Borrowed: a class keeps its dictionary for life.
        classes_.push_back({type, checked(PyObject_GenericGetDict(type, nullptr)).ptr(), 0, {}});
      }
      classes_.back().entries.push_back(step);
    }
    for (const PyGuardStep& given : steps) {
      steps_.push_back(checked_step(given, registers_));
      registers_ += steps_.back().check <= Check::length;
    }
    for (int index : distinct_) check_register(index, registers_);
    for (int index : results_) check_register(index, registers_);
  }

  // The registers that were asked for, or None if a guard fails.
  nb::object operator()(nb::handle module, nb::handle args, nb::handle kwargs) {
    if (const auto known = footprints_.find(module.ptr()); known != footprints_.end()) {
      for (const char* line : known->second.lines) __builtin_prefetch(line, 0, 2);
    }
    Registers registers(constants_, registers_);
    for (nb::handle argument : {module, args, kwargs}) registers.add(Py_NewRef(argument.ptr()));
    for (const GuardStep& step : steps_) {
      if (!run(step, registers)) return failure();
    }
    if (!are_classes_unchanged() || !are_distinct(registers)) return nb::none();
    note_footprint(module.ptr(), registers);
    nb::object values = checked(PyTuple_New(results_.size()));
    for (std::size_t i = 0; i < results_.size(); ++i)
      NB_TUPLE_SET_ITEM(values.ptr(), i, Py_NewRef(registers[results_[i]]));
    return values;
  }

  // A constant may lead back here, as a global function leads to a global model.
  static int traverse(PyObject* self, visitproc visit, void* arg) {
    Py_VISIT(Py_TYPE(self));
    if (nb::inst_ready(self)) Py_VISIT(nb::inst_ptr<Guards>(self)->owners_.ptr());
    return 0;
  }

 private:
  static constexpr int kArguments = 3;

  // It owns all but the constants.
  class Registers {
   public:
    Registers(const std::vector<PyObject*>& constants, int count)
        : room_(count), first_(std::copy(constants.begin(), constants.end(), room_.data())) {}
    ~Registers() { std::for_each(first_, end_, Py_DecRef); }
    PyObject* operator[](int index) { return room_[index]; }
    bool add(PyObject* value) { return value && (*end_++ = value); }

   private:
    Buffer<PyObject*, 1024> room_;
    PyObject **first_, **end_ = first_;
  };

  struct Class {
    PyObject *type, *dictionary;
    unsigned version;  // at which its entries held, or 0
    std::vector<GuardStep> entries;
  };

  static bool run(const GuardStep& step, Registers& registers) {
    PyObject *const a = registers[step.a], *const b = registers[step.b];
    switch (step.check) {
      case Check::dictionary:
        return registers.add(PyObject_GenericGetDict(a, nullptr));
      case Check::item:
        return registers.add(item_of(a, b));
      case Check::attribute:
        return registers.add(PyObject_GetAttr(a, b));
      case Check::length: {
        const Py_ssize_t length = PyObject_Length(a);
        return length >= 0 && registers.add(PyLong_FromSsize_t(length));
      }
      case Check::is:
        return a == b;
      case Check::type:
        return reinterpret_cast<PyObject*>(Py_TYPE(a)) == b;
      case Check::equal:
        return Py_TYPE(a) == Py_TYPE(b) && PyObject_RichCompareBool(a, b, Py_EQ) == 1;
      case Check::lacks:
        return (PyDict_CheckExact(a) ? PyDict_Contains(a, b) : PySequence_Contains(a, b)) == 0;
      case Check::entry:
        return PyDict_Check(a) && PyDict_GetItem(a, b) == registers[step.c];
      case Check::empty:
        return PyDict_Check(a) && NB_DICT_GET_SIZE(a) == 0;
    }
    return false;
  }

  static nb::object failure() {
    if (!PyErr_Occurred()) return nb::none();
    // Python code that a guard has run, if only an audit hook, may have run a signal's handler.
    const nb::python_error error;
    if (!error.matches(PyExc_Exception) || error.traceback().is_valid()) throw error;
    return nb::none();
  }

  bool are_classes_unchanged() {
    for (Class& each : classes_) {
      if (each.version && each.version == version_of(each.type)) continue;
      for (const GuardStep& entry : each.entries) {
        if (PyDict_GetItem(each.dictionary, constants_[entry.b]) != constants_[entry.c])
          return false;
      }
      each.version = version_of(each.type);
    }
    return true;
  }

  // Objects seldom move, so it is enough to note where they are now and then.
  void note_footprint(PyObject* module, Registers& registers) {
    constexpr std::size_t kMostModules = 256, kCallsBetween = 256;
    if (footprints_.size() > kMostModules) footprints_.clear();
    auto& [lines, calls] = footprints_[module];
    if (calls++ % kCallsBetween != 1) return;
    lines.clear();
    for (const Class& each : classes_) {
      lines.push_back(reinterpret_cast<const char*>(&version_of(each.type)));
      if (!each.version) add_lines(each.dictionary, lines);
    }
    for (const GuardStep& step : steps_) {
      if (step.check == Check::type || step.check == Check::is) continue;
      add_lines(registers[step.a], lines);
      add_lines(registers[step.b], lines);
    }
    for (int i = int(constants_.size()); i < registers_; ++i) add_lines(registers[i], lines);
    for (const char*& line : lines) line -= reinterpret_cast<std::uintptr_t>(line) % 64;
    std::sort(lines.begin(), lines.end());
    lines.erase(std::unique(lines.begin(), lines.end()), lines.end());
    lines.shrink_to_fit();
  }

  bool are_distinct(Registers& registers) const {
    Buffer<PyObject*, 128> objects(distinct_.size());
    PyObject** const end = std::transform(distinct_.begin(), distinct_.end(), objects.data(),
                                          [&](int index) { return registers[index]; });
    std::sort(objects.data(), end);
    return std::adjacent_find(objects.data(), end) == end;
  }

  nb::tuple owners_;
  std::vector<PyObject*> constants_;
  std::vector<Class> classes_;
  std::vector<GuardStep> steps_;
  std::vector<int> distinct_, results_;
  int registers_;
  struct Visits {
    Footprint lines;
    std::size_t calls = 0;
  };
  std::unordered_map<PyObject*, Visits> footprints_;  // by module, which may be gone
};

}  // namespace

void bind_guards(nb::module_& module) {
  nb::enum_<Check>(module, "Check")
      .value("dictionary", Check::dictionary)
      .value("item", Check::item)
      .value("attribute", Check::attribute)
      .value("length", Check::length)
      .value("identical", Check::is)
      .value("type", Check::type)
      .value("equal", Check::equal)
      .value("lacks", Check::lacks)
      .value("entry", Check::entry)
      .value("empty", Check::empty);
  static const PyType_Slot slots[] = {{Py_tp_traverse, reinterpret_cast<void*>(Guards::traverse)},
                                      {}};
  nb::class_<Guards>(module, "Guards", nb::type_slots(slots))
      .def(nb::init<const nb::tuple&, nb::handle, const std::vector<PyGuardStep>&,
                    const std::vector<PyGuardStep>&, std::vector<int>, std::vector<int>>(),
           "constants"_a, "absent"_a, "steps"_a, "class_entries"_a, "distinct"_a, "results"_a)
      .def("check", &Guards::operator(), "module"_a, "args"_a, "kwargs"_a);
}

}  // namespace tilemul
