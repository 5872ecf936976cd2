// What the runtime and the kernels know of each other.
//
// The kernels are compiled once for each instruction set. The linker keeps one copy of any inline
// function that several objects define, and might keep the AVX-512 one. So the headers at this
// level only declare, and the kernels use no inline code from outside their own namespace.
#pragma once

#include <cstddef>
#include <cstdint>

namespace tp {

using Index = std::int64_t;

// In the order of `dtypes.ALL`.
enum class DType { Bool, U8, U16, U32, U64, I8, I16, I32, I64, F16, BF16, F32, F64 };

constexpr int kMaxRank = 32;
constexpr int kMaxOperands = 5;

// Nested loops, outermost first, with each operand's stride in elements.
struct Loop {
  int rank;
  Index count;
  Index length[kMaxRank];
  Index stride[kMaxRank][kMaxOperands];
};

// The named parameters that the Python planner chose for a kernel.
class Request {
 public:
  virtual Index integer(const char* name) const = 0;
  virtual double real(const char* name) const = 0;
  virtual DType dtype(const char* name) const = 0;
  virtual Loop loop(const char* name) const = 0;
  virtual bool has(const char* name) const = 0;
  virtual bool is(const char* name, const char* text) const = 0;
  [[noreturn]] virtual void refuse() const = 0;

 protected:
  ~Request() = default;
};

// A kernel bound to its shapes and strides. It holds no data, so any thread may run it.
class Kernel {
 public:
  Kernel();
  virtual ~Kernel();
  virtual void run(char* const* data) const = 0;
};

struct KernelEntry {
  const char* name;  // null at the end of a list
  Kernel* (*build)(const Request&);
};

// `bits` holds the index as a 64-bit integer of its own signedness.
[[noreturn]] void throw_out_of_range(std::uint64_t bits, bool is_signed, Index size);
[[noreturn]] void throw_unhandled(DType dtype);
[[noreturn]] void throw_unhandled_size(Index bytes);
[[noreturn]] void throw_unplanned();

}  // namespace tp
