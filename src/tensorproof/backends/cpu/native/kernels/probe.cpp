// Loops at the limits of the hardware, which the benchmark measures kernels against.
#include "folds.h"

namespace tp::TP_ISA {
namespace {

// data: float32 input [rows, length], and the total of each row from `first` on. A row is read as
// several streams, which are fetched `ahead` bytes early. Processors differ in what suits them.
template <int Streams>
struct ReadProbe : Kernel {
  const Index first, rows, length, ahead;

  explicit ReadProbe(const Request& r)
      : first(r.integer("first")),
        rows(r.integer("rows")),
        length(r.integer("length")),
        ahead(r.integer("ahead")) {}

  void run(char* const* data) const override {
    constexpr int kInLine = 64 / sizeof(float), kTotals = 8;
    constexpr int kStep = kTotals / Streams * kInLine;
    parallel_ranges(rows, double(length), [&](Index begin, Index end) {
      const Index part = length / Streams, early = ahead;
      for (Index row = begin; row < end; ++row) {
        const float* x = as<float>(data[0]) + (first + row) * length;
        F32 totals[kTotals] = {};
        for (Index at = 0; at < part; at += kStep) {
          TP_UNROLL for (int i = 0; i < kTotals; ++i) {
            const float* line = x + i % Streams * part + at + i / Streams * kInLine;
            if (early) prefetch<false, 3>(line, early);
            TP_UNROLL for (int j = 0; j < kInLine; j += kLanes<float>) totals[i] += load(line + j);
          }
        }
        TP_UNROLL for (int i = 1; i < kTotals; ++i) totals[0] += totals[i];
        as<float>(data[1])[row] = fold(totals[0], Plus{});
      }
    });
  }
};

Kernel* read_probe(const Request& request) {
  const Index streams = request.integer("streams");
  if (streams == 1) return new ReadProbe<1>(request);
  if (streams == 2) return new ReadProbe<2>(request);
  if (streams == 4) return new ReadProbe<4>(request);
  if (streams == 8) return new ReadProbe<8>(request);
  throw_unplanned();
}

// Each of these adds to every lane of a total the number of products that it has made there.
struct Floats {
  static bool is_supported() { return true; }
  static TP_INLINE F32 ones(F32 one) { return one; }
  static TP_INLINE F32 step(F32 total, F32 ones) { return multiply_add(total, ones, ones); }
  static TP_INLINE F32 start(int count) { return splat(float(count)); }
  static TP_INLINE F32 count(F32 total) { return total; }
};

#if defined(__AVX512F__)
struct Bfloat16Pairs : Floats {
  static TP_INLINE F32 ones(F32 one) { return (F32)((U32)one | (U32)one >> 16); }
  static TP_INLINE F32 step(F32 total, F32 ones) {
    asm("vdpbf16ps %1, %1, %0" : "+v"(total) : "v"(ones));
    return total;
  }
};

struct ByteQuads {
  static bool is_supported() { return __builtin_cpu_supports("avx512vnni"); }
  static TP_INLINE F32 ones(F32 one) { return (F32)(convert<int>(one) * 0x01010101); }
  static TP_INLINE F32 step(F32 total, F32 ones) {
    asm("vpdpbusd %1, %1, %0" : "+v"(total) : "v"(ones));
    return total;
  }
  static TP_INLINE F32 start(int count) { return (F32)splat(count); }
  static TP_INLINE F32 count(F32 total) { return convert<float>((I32)total); }
};
#endif

// data: the float32 1 for each row, and the number of operations done on each, which is 0 on a
// processor without the instruction.
template <class Unit>
struct MultiplyAddProbe : Kernel {
  const Index rows, length;

  explicit MultiplyAddProbe(const Request& r)
      : rows(r.integer("rows")), length(Unit::is_supported() ? r.integer("length") : 0) {}

  void run(char* const* data) const override {
    constexpr int kChains = kRegisters * 3 / 4;
    parallel_ranges(rows, 8.0 * length, [&](Index begin, Index end) {
      for (Index row = begin; row < end; ++row) {
        // The 1 comes from memory and every chain starts apart, so the compiler can skip nothing.
        const F32 ones = Unit::ones(splat(as<float>(data[0])[row]));
        F32 chains[kChains];
        TP_UNROLL for (int i = 0; i < kChains; ++i) chains[i] = Unit::start(i);
        for (Index step = 0; step < length; ++step) {
          TP_UNROLL for (int i = 0; i < kChains; ++i) chains[i] = Unit::step(chains[i], ones);
        }
        F32 counted{};
        TP_UNROLL for (int i = 0; i < kChains; ++i) counted += Unit::count(chains[i]) - float(i);
        as<float>(data[1])[row] = 2 * fold(counted, Plus{});
      }
    });
  }
};

}  // namespace

extern const KernelEntry probe_kernels[] = {
    {"probe_read", read_probe},
    {"probe_multiply_add", plain<MultiplyAddProbe<Floats>>},
#if defined(__AVX512F__)
    {"probe_bfloat16_pairs", plain<MultiplyAddProbe<Bfloat16Pairs>>},
    {"probe_byte_quads", plain<MultiplyAddProbe<ByteQuads>>},
#endif
    {}};

}  // namespace tp::TP_ISA
