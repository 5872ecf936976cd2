// Elementwise ops on floats. 16-bit elements widen as they load, and round once as they store.
#include "../simd/binary_functions.h"
#include "../simd/derivatives.h"
#include "../simd/extremes.h"
#include "spans.h"

namespace tp::TP_ISA {
namespace {

// An op is a struct with a function of three vectors, of which it uses the first `kArity`.
template <class T, class Op>
void span(char* out, char* const* in, Index count, unsigned repeats) {
  using V = Vec<Wide<T>>;
  constexpr int N = kLanes<Wide<T>>, kTogether = 4;
  const T *const a = as<T>(in[0]), *const b = as<T>(in[1]), *const c = as<T>(in[2]);
  const Index a_moves = repeats & 1 ? 0 : -1, b_moves = repeats & 2 ? 0 : -1,
              c_moves = repeats & 4 ? 0 : -1;
  const auto compute = [&](Index at, auto n) TP_LAMBDA {
    const V first = load(a + (at & a_moves), n);
    return Op::apply(first, Op::kArity > 1 ? load(b + (at & b_moves), n) : first,
                     Op::kArity > 2 ? load(c + (at & c_moves), n) : first);
  };
  using Result = decltype(compute(0, Full{}));
  constexpr bool kIsTest = !std::is_same_v<Result, V>;
  auto* const results = as<std::conditional_t<kIsTest, Bool, T>>(out);
  const auto put = [&](Index at, Result result, auto n) TP_LAMBDA {
    if constexpr (kIsTest) result &= 1;
#if defined(__AVX512F__)
    // GCC would narrow these a lane at a time.
    if constexpr (kIsTest && N == 8) {
      const auto bytes = (Vec<std::uint8_t, 16>)_mm512_cvtepi64_epi8((__m512i)result);
      if constexpr (std::is_same_v<decltype(n), Full>) {
        return write(results + at, ((Vec<std::uint64_t, 2>)bytes)[0]);
      } else {
        return write(results + at, bytes, n);
      }
    }
#endif
    store(results + at, result, n);
  };
  Index at = 0;
  // A function is one long chain of operations, and only several at once keep the processor busy.
  if constexpr (!Op::kIsBulky) {
    for (; at + kTogether * N <= count; at += kTogether * N) {
      constexpr int kBytes = kTogether * N * sizeof(T);
      fetch_ahead<kBytes>(a + (at & a_moves));
      if constexpr (Op::kArity > 1) fetch_ahead<kBytes>(b + (at & b_moves));
      fetch_ahead<kTogether * N * sizeof(*results)>(results + at);
      Result several[kTogether];
      TP_UNROLL for (int i = 0; i < kTogether; ++i) several[i] = compute(at + i * N, Full{});
      TP_UNROLL for (int i = 0; i < kTogether; ++i) put(at + i * N, several[i], Full{});
    }
  }
  each_vector<Wide<T>>(count - at,
                       [&](Index i, auto n) TP_LAMBDA { put(at + i, compute(at + i, n), n); });
}

// A sign is one bit, so 16-bit elements need not be widened to change it.
template <std::uint16_t kKept, std::uint16_t kFlipped>
void sign_span(char* out, char* const* in, Index count, unsigned repeats) {
  using Bits = std::uint16_t;
  Bits* const results = as<Bits>(out);
  const Bits* const a = as<Bits>(in[0]);
  if (repeats & 1) {
    const Bits same = (*a & kKept) ^ kFlipped;
    return copy_run(results, &same, 0, count);
  }
  each_vector<Bits>(count, [&](Index at, auto n) TP_LAMBDA {
    if constexpr (kVectorBytes >= 32) fetch_ahead(results + at);
    write(results + at, (read<Vec<Bits>>(a + at, n) & kKept) ^ kFlipped, n);
  });
}

// A long function of bfloat16 is quicker to look up, since real data meets only a few kilobytes of
// its table. The function's own span fills that, when the op is first planned.
template <Span kCompute>
Span tabulated() {
  using Bits = std::uint16_t;
  constexpr Index kValues = 1 << 16;
  static Bits table[kValues];
  static const Span look_up = []() -> Span {
    const StandardArithmetic arithmetic;
    for (Index i = 0; i < kValues; ++i) table[i] = Bits(i);
    char* const every_value[3] = {reinterpret_cast<char*>(table)};
    kCompute(every_value[0], every_value, kValues, 0);
    return [](char* out, char* const* in, Index count, unsigned repeats) {
      Bits* const results = as<Bits>(out);
      const Bits* const a = as<Bits>(in[0]);
      if (repeats & 1) return copy_run(results, table + *a, 0, count);
      _Pragma("GCC unroll 8") for (Index i = 0; i < count; ++i) results[i] = table[a[i]];
    };
  }();
  return look_up;
}

#define TP_DEFINE_OP(Op, arity, bulky, expression)                                 \
  struct Op {                                                                      \
    enum { kArity = arity, kIsBulky = bulky };                                     \
    static TP_INLINE auto apply(V a, [[maybe_unused]] V b, [[maybe_unused]] V c) { \
      return expression;                                                           \
    }                                                                              \
  }

// One exponent throughout need not be looked at in every vector. The bits are those of `any_power`.
template <class T>
void power_span(char* out, char* const* in, Index count, unsigned repeats) {
  using V = Vec<Wide<T>>;
  TP_DEFINE_OP(Square, 1, false, a * a);
  TP_DEFINE_OP(Cube, 1, false, a * a * a);
  TP_DEFINE_OP(Root, 1, false, half_power(a));
  TP_DEFINE_OP(Power, 2, true, any_power(a, b));
  const Wide<T> exponent = repeats & 2 ? cast<Wide<T>>(*as<T>(in[1])) : 0;
  if (exponent == 2) return span<T, Square>(out, in, count, repeats);
  if (exponent == 3) return span<T, Cube>(out, in, count, repeats);
  if (exponent == 0.5) return span<T, Root>(out, in, count, repeats);
  span<T, Power>(out, in, count, repeats);
}

#define TP_OP(name, arity, bulky, expression)   \
  if (request.is("op", name)) {                 \
    TP_DEFINE_OP(Op, arity, bulky, expression); \
    return span<T, Op>;                         \
  }
#define TP_UNARY(name, expression) TP_OP(name, 1, false, expression)
#define TP_LONG(name, expression)                                               \
  if (request.is("op", name)) {                                                 \
    TP_DEFINE_OP(Op, 1, false, expression);                                     \
    if constexpr (std::is_same_v<T, BFloat16>) return tabulated<span<T, Op>>(); \
    return span<T, Op>;                                                         \
  }
// For an op that calls the C library for some lanes, and is too much code to unroll.
#define TP_BULKY(name, arity, expression) TP_OP(name, arity, true, expression)
#define TP_BINARY(name, expression) TP_OP(name, 2, false, expression)

template <class T>
Span find(const Request& request) {
  using A = Wide<T>;
  using V = Vec<A>;
  TP_BINARY("add", a + b)
  TP_BINARY("subtract", a - b)
  TP_BINARY("multiply", a * b)
  TP_BINARY("divide", a / b)
  TP_BULKY("floor_divide", 2, floored_division(a, b).quotient)
  TP_BULKY("remainder", 2, floored_division(a, b).remainder)
  if (request.is("op", "pow")) return power_span<T>;
  TP_BINARY("maximum", maximum(a, b))
  TP_BINARY("minimum", minimum(a, b))
  TP_OP("clip", 3, false, minimum(maximum(a, b), c))
  TP_BINARY("equal", a == b)
  TP_BINARY("not_equal", a != b)
  TP_BINARY("less", a < b)
  TP_BINARY("less_equal", a <= b)
  TP_BINARY("greater", a > b)
  TP_BINARY("greater_equal", a >= b)
  if constexpr (kIsShortFloat<T>) {
    if (request.is("op", "negative")) return sign_span<0xffff, 0x8000>;
    if (request.is("op", "abs")) return sign_span<0x7fff, 0>;
  } else {
    TP_UNARY("negative", -a)
    TP_UNARY("abs", magnitude(a))
  }
  TP_UNARY("round", nearest_whole(a))
  TP_UNARY("floor", whole_below(a))
  TP_UNARY("ceil", -whole_below(-a))
  TP_UNARY("sign", magnitude(a) > 0 ? signed_like(splat(A(1)), a) : magnitude(a))
  TP_UNARY("isinf", magnitude(a) == kInfinity<A>)
  TP_UNARY("isnan", a != a)
  TP_UNARY("isfinite", magnitude(a) < kInfinity<A>)
  TP_UNARY("exp", exp(a))
  TP_UNARY("expm1", expm1(a))
  TP_UNARY("log", log(a))
  TP_UNARY("log2", log2(a))
  TP_LONG("log1p", log1p(a))
  TP_UNARY("sqrt", sqrt(a))
  TP_UNARY("rsqrt", 1 / sqrt(a))
  TP_BULKY("sin", 1, sin(a))
  TP_BULKY("cos", 1, cos(a))
  TP_UNARY("tanh", tanh(a))
  TP_LONG("erf", erf(a))
  TP_UNARY("relu", larger(V{}, a))
  TP_LONG("softplus", larger(V{}, a) + log_sum_excess(a))
  TP_BINARY("logaddexp", maximum(a, b) + log_sum_excess(a == b ? V{} : a - b))
  TP_UNARY("sigmoid", scaled_sigmoid(splat(A(1)), a))
  TP_UNARY("silu", scaled_sigmoid(above_minus_infinity(a), a))
  TP_LONG("gelu", gelu(a))
  TP_UNARY("gelu_by_tanh", gelu_by_tanh(a))
  TP_BINARY("silu_backward", a * silu_derivative(b))
  TP_BINARY("gelu_backward", a * gelu_derivative(b))
  TP_BINARY("gelu_backward_by_tanh", a * gelu_by_tanh_derivative(b))
  return nullptr;
}

}  // namespace

Span float_span(const Request& request) {
  return with_float(request.dtype("dtype"), [&](auto t) { return find<decltype(t)>(request); });
}

}  // namespace tp::TP_ISA
