// Every elementwise op, cast and strided copy: a thread takes one pack of each operand.
#include "operations.cuh"
#include "strided_indexing.cuh"

namespace tp {

template <class Op, class Out, int V, class... In>
TP_DEVICE Pack<Out, V> apply(const Pack<In, V>&... packs) {
  return make_pack<Out, V>([&](int j) { return convert<Out>(Op::of(widen(packs[j])...)); });
}

// In each indexer the output comes first.
template <class Op, class Out, class A>
__global__ void __launch_bounds__(kThreads) unary(Out* out, const A* a, PackIndexer<2> indexer) {
  constexpr int V = kPack<A>;
  Offsets<2> at;
  if (const PackMask live = indexer.place<V>(at)) {
    const auto x = load<V>(a + at.of[1], live, indexer.steps[1]);
    store(out + at.of[0], apply<Op, Out, V>(x), live, indexer.steps[0]);
  }
}

// Numbers are operands too, and one read serves all of a pack's places.
template <int V, class T>
TP_DEVICE Pack<T, V> load_or_repeat(const T* at, PackMask live, int64 step) {
  if (step != 0) return load<V>(at, live, step);
  const T only = *at;
  return make_pack<T, V>([&](int) { return only; });
}

template <class Op, class Out, class A>
__global__ void __launch_bounds__(kThreads)
    binary(Out* out, const A* a, const A* b, PackIndexer<3> indexer) {
  constexpr int V = kPack<A>;
  Offsets<3> at;
  if (const PackMask live = indexer.place<V>(at)) {
    const auto x = load_or_repeat<V>(a + at.of[1], live, indexer.steps[1]);
    const auto y = load_or_repeat<V>(b + at.of[2], live, indexer.steps[2]);
    store(out + at.of[0], apply<Op, Out, V>(x, y), live);
  }
}

template <class Op, class Out, class A>
__global__ void __launch_bounds__(kThreads)
    ternary(Out* out, const A* a, const Out* b, const Out* c, PackIndexer<4> indexer) {
  constexpr int V = kPack<Out>;
  Offsets<4> at;
  if (const PackMask live = indexer.place<V>(at)) {
    const auto x = load_or_repeat<V>(a + at.of[1], live, indexer.steps[1]);
    const auto y = load_or_repeat<V>(b + at.of[2], live, indexer.steps[2]);
    const auto z = load_or_repeat<V>(c + at.of[3], live, indexer.steps[3]);
    store(out + at.of[0], apply<Op, Out, V>(x, y, z), live);
  }
}

}  // namespace tp
