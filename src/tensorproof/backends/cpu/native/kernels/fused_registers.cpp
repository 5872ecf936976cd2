// The stage for ops that cost less than a pass through the cache would. It interprets them on a
// tile that stays in half of the registers, so one dispatch serves that many vectors. Each of them
// is exact or correctly rounded, and so has the bits of its span.
#include "folds.h"
#include "fused.h"

namespace tp::TP_ISA {
namespace {

// The tile is an op's first operand, but its second in those named `*_swapped`. A bool is held as a
// mask as wide as the floats. Those named `keep_*` replace the tile by their last operand, in the
// lanes where they do not keep it.
// clang-format off
#define TP_INSTRUCTIONS(X)                                                                         \
  X(load) X(store) X(stream) X(load_bools) X(store_bools) X(from_bools)                            \
  X(add) X(subtract) X(subtract_swapped) X(multiply) X(square) X(divide) X(divide_swapped)         \
  X(maximum) X(maximum_swapped) X(minimum) X(minimum_swapped)                                      \
  X(negative) X(abs) X(relu) X(sqrt) X(rsqrt)                                                      \
  X(equal) X(not_equal) X(less) X(less_equal) X(greater) X(greater_equal)                          \
  X(bitwise_and) X(bitwise_or) X(bitwise_xor) X(logical_not) X(where) X(keep_if) X(keep_unless)    \
  X(keep_if_less) X(keep_if_less_equal) X(keep_if_greater) X(keep_if_greater_equal)                \
  X(keep_unless_less) X(keep_unless_less_equal) X(keep_unless_greater) X(keep_unless_greater_equal)
// clang-format on

#define TP_ENUMERATOR(name) name,
enum class Code { TP_INSTRUCTIONS(TP_ENUMERATOR) };

struct Instruction {
  Code code;
  Operand x{}, y{}, z{};

  static Code code_of(const Request& r) {
#define TP_MATCH(name) \
  if (r.is("code", #name)) return Code::name;
    TP_INSTRUCTIONS(TP_MATCH)
    r.refuse();
    return {};
  }

  void read(const Request& r) {
    code = code_of(r);
    const Index count = r.integer("operands");
    if (count > 0) x.read(Entry(r, "operands", 0));
    if (count > 1) y.read(Entry(r, "operands", 1));
    if (count > 2) z.read(Entry(r, "operands", 2));
  }
};

// Keeps the compiler from working on all of a tile at once, for which the registers are too few.
template <class V>
TP_INLINE void pin(V& v) {
#if defined(__x86_64__)
  asm volatile("" : "+v"(v));
#elif defined(__aarch64__)
  asm volatile("" : "+w"(v));
#endif
}

template <class A>
struct RegisterStage : Stage {
  using V = Vec<A>;
  using M = Mask<V>;
  static constexpr int N = kLanes<A>, kTile = kRegisters / 2, kSmallTile = 4;
  const List<Instruction> instructions;

  explicit RegisterStage(const Request& r) : Stage(r), instructions(r, "instructions") {}

  static TP_INLINE V chosen(V mask, V a, V b) { return (V)(((M)mask & (M)a) | (~(M)mask & (M)b)); }

  template <int K, class Count>
  TP_INLINE void run_tile(const Part& part, Index row, Index column, Count n) const {
    V tile[K] = {};
    const auto address = [&](const Operand& operand)
                             TP_LAMBDA { return part.start(operand, row) + column * operand.step; };
    const auto each = [&](auto body) TP_LAMBDA {
      TP_UNROLL for (int i = 0; i < K; ++i) pin(tile[i]), body(tile[i], i), pin(tile[i]);
    };
    // Calls `body` with a function that gives each vector of the operand.
    const auto with = [&](const Operand& operand, auto body) TP_LAMBDA {
      const A* from = as<A>(address(operand));
      if (operand.repeats) {
        body([same = splat(*from)](int) TP_LAMBDA { return same; });
      } else {
        body([=](int i) TP_LAMBDA { return read<V>(from + i * N, n); });
      }
    };
    const auto binary = [&](const Operand& operand, auto op) TP_LAMBDA {
      with(operand,
           [&](auto x) TP_LAMBDA { each([&](V& t, int i) TP_LAMBDA { t = (V)op(t, x(i)); }); });
    };
#define TP_UNARY(name, expression) \
  case Code::name: each([&](V& t, int) TP_LAMBDA { t = (V)(expression); }); break;
#define TP_BINARY(name, expression) \
  case Code::name: binary(instruction.x, [](V t, V x) TP_LAMBDA { return expression; }); break;
#define TP_TERNARY(name, expression)                                                         \
  case Code::name:                                                                           \
    with(instruction.x, [&](auto x) TP_LAMBDA {                                              \
      with(instruction.y,                                                                    \
           [&](auto y) TP_LAMBDA { each([&](V& t, int i) TP_LAMBDA { t = expression; }); }); \
    });                                                                                      \
    break;
// x does not repeat. Stepping through z, by 0 if it does, halves the code.
#define TP_CHOICE(name, expression)                                                 \
  case Code::name: {                                                                \
    const A *x = as<A>(address(instruction.x)), *z = as<A>(address(instruction.z)); \
    const Index step = instruction.z.repeats ? 0 : N;                               \
    if (step == 0) write(repeated, splat(*z)), z = repeated;                        \
    with(instruction.y, [&](auto y) TP_LAMBDA {                                     \
      each([&](V& t, int i) TP_LAMBDA {                                             \
        const V a = read<V>(x + i * N, n), b = y(i), other = read<V>(z, n);         \
        t = expression;                                                             \
        z += step;                                                                  \
      });                                                                           \
    });                                                                             \
    break;                                                                          \
  }
#define TP_CHOICES(name, comparison)                \
  TP_CHOICE(keep_if_##name, comparison ? t : other) \
  TP_CHOICE(keep_unless_##name, comparison ? other : t)
    alignas(64) A repeated[N];
    for (const Instruction& instruction : instructions) {
      switch (instruction.code) {
        TP_BINARY(load, x)
        TP_BINARY(add, t + x)
        TP_BINARY(subtract, t - x)
        TP_BINARY(subtract_swapped, x - t)
        TP_BINARY(multiply, t * x)
        TP_BINARY(divide, t / x)
        TP_BINARY(divide_swapped, x / t)
        TP_BINARY(maximum, Maximum<A>{}(t, x))
        TP_BINARY(maximum_swapped, Maximum<A>{}(x, t))
        TP_BINARY(minimum, Minimum<A>{}(t, x))
        TP_BINARY(minimum_swapped, Minimum<A>{}(x, t))
        TP_BINARY(equal, t == x)
        TP_BINARY(not_equal, t != x)
        TP_BINARY(less, t < x)
        TP_BINARY(less_equal, t <= x)
        TP_BINARY(greater, t > x)
        TP_BINARY(greater_equal, t >= x)
        TP_BINARY(bitwise_and, (M)t & (M)x)
        TP_BINARY(bitwise_or, (M)t | (M)x)
        TP_BINARY(bitwise_xor, (M)t ^ (M)x)
        TP_UNARY(square, t * t)
        TP_UNARY(negative, -t)
        TP_UNARY(abs, magnitude(t))
        TP_UNARY(relu, larger(V{}, t))
        TP_UNARY(sqrt, sqrt(t))
        TP_UNARY(rsqrt, 1 / sqrt(t))
        TP_UNARY(logical_not, ~(M)t)
        TP_UNARY(from_bools, (M)t & (M)splat(A(1)))
        TP_TERNARY(where, chosen(t, x(i), y(i)))
        TP_TERNARY(keep_if, chosen(x(i), t, y(i)))
        TP_TERNARY(keep_unless, chosen(x(i), y(i), t))
        TP_CHOICES(less, a < b)
        TP_CHOICES(less_equal, a <= b)
        TP_CHOICES(greater, a > b)
        TP_CHOICES(greater_equal, a >= b)
        case Code::stream:
          if (char* to = address(instruction.x); K > 1 && std::uintptr_t(to) % kVectorBytes == 0) {
            each([&](V& t, int i) TP_LAMBDA { write_past_caches(to + i * kVectorBytes, (F32)t); });
            break;
          }
          [[fallthrough]];
        case Code::store:
          each([&, to = as<A>(address(instruction.x))](V& t, int i)
                   TP_LAMBDA { write(to + i * N, t, n); });
          break;
        case Code::load_bools:
          each([&, from = as<std::uint8_t>(address(instruction.x))](V& t, int i)
                   TP_LAMBDA { t = (V)(load_as<A>(from + i * N, n) != 0); });
          break;
        case Code::store_bools:
          each([&, to = as<Bool>(address(instruction.x))](V& t, int i)
                   TP_LAMBDA { store(to + i * N, (M)t & 1, n); });
          break;
        default: __builtin_unreachable();
      }
    }
  }

  TP_NOINLINE void run_rest(const Part& part, Index row, Index column, Index length) const {
    for (; column + kSmallTile * N <= length; column += kSmallTile * N) {
      run_tile<kSmallTile>(part, row, column, Full{});
    }
    for (; column < length; column += N) {
      run_tile<1>(part, row, column, int(smaller<Index>(N, length - column)));
    }
  }

  void run(const Part& given) const override {
    const Part part = given;  // which no store can be suspected of changing
    const Index runs = runs_in(part), length = run_length(part);
    const Index share = fetch_end == fetch_begin ? 0
                                                 : blocks_of(runs * blocks_of(kTile * N, length),
                                                             fetch_end - fetch_begin);
    Index fetched = fetch_begin;
    const auto fetch_share = [&]() TP_LAMBDA {
      const Index end = smaller(fetched + share, fetch_end);
      if (end > fetched) part.fetch_next(fetched, end);
      fetched = end;
    };
    for (Index row = 0; row < runs; ++row) {
      Index column = 0;
      for (; column + kTile * N <= length; column += kTile * N) {
        fetch_share();
        run_tile<kTile>(part, row, column, Full{});
      }
      if (column < length) {
        fetch_share();
        run_rest(given, row, column, length);
      }
    }
  }
};

}  // namespace

Stage* register_stage(const Request& request) {
  const DType dtype = request.dtype("dtype");
  if (dtype == DType::F32) return new RegisterStage<float>(request);
  if (dtype == DType::F64) return new RegisterStage<double>(request);
  throw_unhandled(dtype);
}

}  // namespace tp::TP_ISA
