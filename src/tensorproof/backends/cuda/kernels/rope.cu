// Rotary position embedding.
#include "functions.cuh"
#include "strided_indexing.cuh"

namespace tp {

// The indexer is over the first feature of each pair in the output and in x, and over the tables.
// The gaps lead from there to the second feature.
template <class T, class Table>
__global__ void __launch_bounds__(kThreads)
    rope(T* out, const T* x, const Table* cosines, const Table* sines, int64 out_gap, int64 x_gap,
         PackIndexer<4> indexer) {
  using F = Wide<T>;
  constexpr int V = kPack<T>;
  Offsets<4> at;
  const PackMask live = indexer.place<V>(at);
  if (!live) return;
  const auto a = load<V>(x + at.of[1], live, indexer.steps[1]);
  const auto b = load<V>(x + at.of[1] + x_gap, live, indexer.steps[1]);
  const auto cosine = load<V>(cosines + at.of[2], live, indexer.steps[2]);
  const auto sine = load<V>(sines + at.of[3], live, indexer.steps[3]);
  const auto turned = [&](const Pack<T>& along, const Pack<T>& across, F sign) {
    return make_pack<T, V>([&](int j) {
      return convert<T>(math::fma(widen(along[j]), convert<F>(cosine[j]),
                                  sign * widen(across[j]) * convert<F>(sine[j])));
    });
  };
  store(out + at.of[0], turned(a, b, -1), live, indexer.steps[0]);
  store(out + at.of[0] + out_gap, turned(b, a, 1), live, indexer.steps[0]);
}

}  // namespace tp
