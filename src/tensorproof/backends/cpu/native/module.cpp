// The Python face of the native code: programs of kernels, run on NumPy arrays.
#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#define NPY_NO_DEPRECATED_API NPY_2_0_API_VERSION
#include <numpy/arrayobject.h>
#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <map>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

#include "instruction_sets.h"
#include "kept_blocks.h"
#include "kernel.h"
#include "memory.h"
#include "pool.h"
#include "views.h"

namespace nb = nanobind;

namespace tp {
namespace {

// NumPy has its own cache for blocks this small.
constexpr std::size_t kSmallBytes = 1024;
constexpr int kMaxSlotsPerStep = 64;
// Each poll for a signal needs the interpreter's lock, which a busy thread keeps for 5 ms.
constexpr std::int64_t kPollNanoseconds = 200'000'000;

// Python handles signals on this thread alone.
unsigned long main_thread = 0;

struct OutOfRange {
  std::uint64_t bits;
  bool is_signed;
  Index size;
  std::size_t step = 0;
};

const char* name_of(DType dtype) {
  switch (dtype) {
    case DType::Bool: return "bool";
    case DType::U8: return "uint8";
    case DType::U16: return "uint16";
    case DType::U32: return "uint32";
    case DType::U64: return "uint64";
    case DType::I8: return "int8";
    case DType::I16: return "int16";
    case DType::I32: return "int32";
    case DType::I64: return "int64";
    case DType::F16: return "float16";
    case DType::BF16: return "bfloat16";
    case DType::F32: return "float32";
    case DType::F64: return "float64";
  }
  return "a dtype that `DType` in kernel.h lacks";
}

class DictRequest final : public Request {
 public:
  explicit DictRequest(nb::dict parameters) : parameters_(std::move(parameters)) {}

  Index integer(const char* name) const override { return nb::cast<Index>(parameters_[name]); }
  double real(const char* name) const override { return nb::cast<double>(parameters_[name]); }
  DType dtype(const char* name) const override { return DType(integer(name)); }
  bool has(const char* name) const override {
    return parameters_.contains(name) && !parameters_[name].is_none();
  }
  bool is(const char* name, const char* text) const override {
    return nb::cast<std::string>(parameters_[name]) == text;
  }

  Loop loop(const char* name) const override {
    Loop loop{};
    loop.count = 1;
    for (const auto& [length, strides] :
         nb::cast<std::vector<std::pair<Index, std::vector<Index>>>>(parameters_[name])) {
      if (loop.rank == kMaxRank || strides.size() > kMaxOperands) refuse();
      std::copy(strides.begin(), strides.end(), loop.stride[loop.rank]);
      loop.length[loop.rank++] = length;
      loop.count *= length;
    }
    return loop;
  }

  [[noreturn]] void refuse() const override {
    throw std::logic_error(std::string("no native kernel for ") + nb::repr(parameters_).c_str());
  }

 private:
  nb::dict parameters_;
};

// How often each kernel has run whole, and split into tasks. The tests prove coverage with it.
struct Usage {
  std::atomic<std::uint64_t> whole{0}, split{0};
};
std::map<std::string, Usage> usage;

// While set, this thread's buffers come from a Python function of their size.
thread_local PyObject* allocator = nullptr;

// An object that owns `bytes` of memory, and that memory.
std::pair<nb::object, char*> allocate(std::size_t bytes) {
  if (allocator != nullptr) {
    nb::object array = nb::handle(allocator)(bytes);
    return {array, PyArray_BYTES(reinterpret_cast<PyArrayObject*>(array.ptr()))};
  }
  auto block = std::make_unique<Block>(bytes);
  nb::capsule owner(block.get(), [](void* held) noexcept { delete static_cast<Block*>(held); });
  return {owner, block.release()->data};
}

nb::object empty(const std::vector<npy_intp>& shape, nb::handle dtype) {
  if (!PyArray_DescrCheck(dtype.ptr())) throw nb::type_error("expected a NumPy dtype");
  auto* descriptor = reinterpret_cast<PyArray_Descr*>(dtype.ptr());
  std::size_t bytes = PyDataType_ELSIZE(descriptor);
  for (const npy_intp length : shape) bytes *= length;
  std::pair<nb::object, char*> memory;
  if (bytes >= kSmallBytes || allocator != nullptr) memory = allocate(bytes);
  dtype.inc_ref();
  nb::object array = nb::steal(
      PyArray_NewFromDescr(&PyArray_Type, descriptor, int(shape.size()), shape.data(), nullptr,
                           memory.second, memory.second ? NPY_ARRAY_WRITEABLE : 0, nullptr));
  if (!array.is_valid()) throw nb::python_error();
  if (memory.second != nullptr) {
    PyArray_SetBaseObject(reinterpret_cast<PyArrayObject*>(array.ptr()),
                          memory.first.release().ptr());
  }
  return array;
}

// Lets other Python threads run meanwhile.
class Unlocked {
 public:
  explicit Unlocked(bool wanted) : state_(wanted ? PyEval_SaveThread() : nullptr) {}
  ~Unlocked() {
    try {
      if (state_ != nullptr) PyEval_RestoreThread(state_);
    } catch (...) {
      // A daemon thread that returns while Python exits is ended by unwinding, which would abort
      // the process from here. It waits for the end instead.
      while (true) pause();
    }
  }

  // Runs the Python handlers of the signals that have come. True if one has raised.
  static bool handle_signals(void* unlocked) {
    if (static_cast<Unlocked*>(unlocked)->state_ == nullptr) return false;
    if (PyThread_get_thread_ident() != main_thread) return false;
    PyEval_RestoreThread(static_cast<Unlocked*>(unlocked)->state_);
    const bool has_raised = PyErr_CheckSignals() != 0;
    PyEval_SaveThread();
    return has_raised;
  }

 private:
  PyThreadState* const state_;
};

std::int64_t nanoseconds() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

// Kernels in sequence over numbered slots: first the inputs, then each buffer as it was added.
class Program {
 public:
  Program(const std::string& instruction_set, std::size_t inputs, bool releases_lock)
      : inputs_(inputs), releases_lock_(releases_lock) {
    for (const InstructionSet& set : supported_instruction_sets()) {
      if (instruction_set == set.name) families_ = set.families;
    }
    if (families_ == nullptr) throw nb::value_error("this processor lacks the instruction set");
  }

  std::size_t add_buffer(std::vector<npy_intp> shape, nb::object dtype) {
    buffers_.push_back({std::move(shape), std::move(dtype)});
    return inputs_ + buffers_.size() - 1;
  }

  // Each operand is a slot and an offset into it in bytes.
  void add_step(const std::string& name, std::vector<std::pair<std::size_t, Index>> operands,
                nb::dict parameters) {
    const DictRequest request(std::move(parameters));
    if (operands.size() > kMaxSlotsPerStep) request.refuse();
    for (const KernelEntry* const* family = families_; *family != nullptr; ++family) {
      for (const KernelEntry* entry = *family; entry->name != nullptr; ++entry) {
        if (name != entry->name) continue;
        std::unique_ptr<const Kernel> kernel(entry->build(request));
        return steps_.push_back({std::move(kernel), std::move(operands), &usage.at(name)});
      }
    }
    request.refuse();
  }

  // Once the first of the steps so far has begun, no signal keeps the last from finishing.
  void keep_whole() {
    for (Step& step : steps_) {
      step.may_stop_inside = false;
      step.may_stop_before = &step == steps_.data();
    }
  }

  // Runs the steps of `other` too, with each of its slots at a place here. Returns their number.
  std::size_t append(const Program& other,
                     const std::vector<std::pair<std::size_t, Index>>& places) {
    for (Step step : other.steps_) {
      for (auto& [slot, offset] : step.operands) {
        offset += places.at(slot).second;
        slot = places[slot].first;
      }
      steps_.push_back(std::move(step));
    }
    return other.steps_.size();
  }

  void set_results(std::vector<std::size_t> slots) { results_ = std::move(slots); }

  nb::object call(const nb::args& inputs) const { return call_with(inputs, nullptr); }

  // The results, and as int64 the nanoseconds at which the first step began and each one ended.
  nb::tuple call_timed(const nb::args& inputs) const {
    std::vector<std::int64_t> times(steps_.size() + 1);
    const nb::object results = call_with(inputs, times.data());
    return nb::make_tuple(results, nb::bytes(times.data(), times.size() * sizeof(times[0])));
  }

 private:
  nb::object call_with(const nb::args& inputs, std::int64_t* times) const {
    if (inputs.size() != inputs_) throw nb::type_error("wrong number of arrays");
    std::vector<Slot> slots;
    slots.reserve(inputs_ + buffers_.size());
    for (const nb::handle input : inputs) slots.emplace_back(nb::borrow(input));
    for (const Buffer& buffer : buffers_) slots.emplace_back(empty(buffer.shape, buffer.dtype));
    try {
      Unlocked unlocked(releases_lock_);
      InterruptPoller poller(Unlocked::handle_signals, &unlocked, kPollNanoseconds);
      run(slots, poller, times);
    } catch (const Stopped&) {
      throw nb::python_error();
    }
    if (results_.size() == 1) return slots[results_[0]].array;
    nb::list results;
    for (const std::size_t slot : results_) results.append(slots[slot].array);
    return nb::tuple(results);
  }

  struct Buffer {
    std::vector<npy_intp> shape;
    nb::object dtype;
  };
  struct Step {
    std::shared_ptr<const Kernel> kernel;
    std::vector<std::pair<std::size_t, Index>> operands;
    Usage* usage;
    bool may_stop_before = true, may_stop_inside = true;
  };
  struct Slot {
    explicit Slot(nb::object held) : array(std::move(held)) {
      if (!PyArray_Check(array.ptr())) throw nb::type_error("expected a NumPy array");
      data = PyArray_BYTES(reinterpret_cast<PyArrayObject*>(array.ptr()));
    }
    nb::object array;
    char* data;
  };

  void run(const std::vector<Slot>& slots, InterruptPoller& poller, std::int64_t* times) const {
    const StandardArithmetic arithmetic;
    if (times != nullptr) *times++ = nanoseconds();
    char* data[kMaxSlotsPerStep] = {};
    for (const Step& step : steps_) {
      poller.is_masked = !step.may_stop_before;
      if (&step != steps_.data() && poller.is_interrupted()) throw Stopped{};
      poller.is_masked = !step.may_stop_inside;
      char** next = data;
      for (const auto& [slot, offset] : step.operands) *next++ = slots[slot].data + offset;
      const std::uint64_t before = split_jobs();
      try {
        step.kernel->run(data);
      } catch (OutOfRange& bad) {
        bad.step = &step - steps_.data();
        throw;
      }
      // A kernel takes null for an operand that was left out.
      std::fill(data, next, nullptr);
      (split_jobs() == before ? step.usage->whole : step.usage->split)
          .fetch_add(1, std::memory_order_relaxed);
      if (times != nullptr) *times++ = nanoseconds();
    }
  }

  const KernelEntry* const* families_ = nullptr;
  std::size_t inputs_;
  bool releases_lock_;
  std::vector<Buffer> buffers_;
  std::vector<Step> steps_;
  std::vector<std::size_t> results_;
};

void translate_out_of_range(const std::exception_ptr& thrown, void*) {
  try {
    std::rethrow_exception(thrown);
  } catch (const OutOfRange& bad) {
    const nb::object type =
        nb::module_::import_("tensorproof.kernels.errors").attr("OutOfRangeError");
    const nb::int_ value = bad.is_signed ? nb::int_(Index(bad.bits)) : nb::int_(bad.bits);
    const nb::object error = type(value, bad.size);
    error.attr("step") = bad.step;
    PyErr_SetObject(type.ptr(), error.ptr());
  }
}

}  // namespace

Kernel::Kernel() = default;
Kernel::~Kernel() = default;

void throw_out_of_range(std::uint64_t bits, bool is_signed, Index size) {
  throw OutOfRange{bits, is_signed, size};
}

void throw_unhandled(DType dtype) {
  throw std::logic_error(std::string("this native kernel does not handle ") + name_of(dtype));
}

void throw_unplanned() {
  throw std::logic_error(
      "a native kernel asked, as it ran, for what it had not when it was planned");
}

void throw_unhandled_size(Index bytes) {
  throw std::logic_error("no native kernel moves elements of " + std::to_string(bytes) + " bytes");
}

void bind_mapping(nb::module_& module);

}  // namespace tp

NB_MODULE(_native, module) {
  using namespace tp;
  if (PyArray_ImportNumPyAPI() < 0) throw nb::python_error();
  // Plans stay cached until the interpreter ends.
  nb::set_leak_warnings(false);
  nb::register_exception_translator(translate_out_of_range);
  main_thread = nb::cast<unsigned long>(
      nb::module_::import_("threading").attr("main_thread")().attr("ident"));
  pthread_atfork(nullptr, nullptr, [] { main_thread = PyThread_get_thread_ident(); });
  for (auto* family = supported_instruction_sets()[0].families; *family != nullptr; ++family) {
    for (const KernelEntry* entry = *family; entry->name != nullptr; ++entry) usage[entry->name];
  }

  nb::class_<Program>(module, "Program")
      .def(nb::init<const std::string&, std::size_t, bool>())
      .def("add_buffer", &Program::add_buffer)
      .def("add_step", &Program::add_step)
      .def("keep_whole", &Program::keep_whole)
      .def("append", &Program::append)
      .def("set_results", &Program::set_results)
      .def("run", &Program::call)
      .def("run_timed", &Program::call_timed);
  bind_views(module);
  bind_mapping(module);
  module.def("empty", &empty);
  module.def("release_kept_blocks", &release_kept_blocks);
  module.def("keep_extra_bytes", &keep_extra_bytes);
  module.def("has_fast_bfloat16_pairs", &has_fast_bfloat16_pairs);
  module.def("get_threads", &thread_count);
  module.def("set_threads", &set_thread_count);
  module.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const InstructionSet& set : supported_instruction_sets()) names.push_back(set.name);
    return names;
  });
  module.def(
      "swap_allocator",
      [](nb::object next) {
        const nb::object previous = allocator ? nb::steal(allocator) : nb::none();
        allocator = next.is_none() ? nullptr : next.release().ptr();
        return previous;
      },
      nb::arg().none());
  module.def("kernel_usage", [] {
    std::map<std::string, std::pair<std::uint64_t, std::uint64_t>> counts;
    for (const auto& [name, used] : usage) counts[name] = {used.whole, used.split};
    return counts;
  });
}
