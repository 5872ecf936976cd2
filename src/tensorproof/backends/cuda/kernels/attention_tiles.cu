// Attention for many queries. A block holds a tile of queries and meets the keys a tile at a time,
// with a running softmax (Dao et al., 2022), so scores never leave the chip.
#include "attention_tiles.cuh"

namespace tp {

// A block writes `Bands` times 64 of the values' features. Wider values take several blocks.
template <class T, class K, int Bands>
__global__ void __launch_bounds__(kAttentionThreads, kFewBlocks)
    attention_tiles(T* out, const T* q, const K* k, const K* v, const void* masks,
                    const void* lengths, const void* sinks, IndexChecker checker, Attention call,
                    Divisor query_tiles, Divisor value_tiles) {
  using F = Wide<T>;
  constexpr int N = kQueriesPerThread<F>;
  __shared__ Tiles<F, Bands> tiles;

  const int across = tiles.across(), down = tiles.down();
  int64 batch = blockIdx.x;
  const int64 first_feature = value_tiles.divmod(batch) * Bands * kKeyTile;
  // The last queries see the most keys, so they start first.
  const int64 first_query = (query_tiles.value - 1 - query_tiles.divmod(batch)) * kQueryTile<F>;
  const int64 own_query = first_query + down * N, head = call.heads.divmod(batch);
  int64 key_head = head;
  call.heads_per_key.divmod(key_head);
  const int64 live = call.live_keys(lengths, batch, checker);
  const int64 end = call.keys_seen_by(first_query + kQueryTile<F> - 1, live);

  F mixed[Bands][N][4] = {};
  Exponentials<F> seen[N];  // the peak is the query's, and the total this thread's share
#pragma unroll
  for (auto& one : seen) one = call.opening<F>(sinks, head, across == 0);

  for (int64 first_key = call.first_key_of(first_query, live); first_key < end;
       first_key += kKeyTile) {
    F scores[N][4] = {};
    tiles.multiply(scores, lines_of(q, call.q, batch, head, first_query, call.queries),
                   lines_of(k, call.k, batch, key_head, first_key, end), call.width);
    tiles.template score<false>(scores, call, masks, {batch, head, live, first_query, first_key});
#pragma unroll
    for (int i = 0; i < N; ++i) {
      F peak = -infinity<F>();
#pragma unroll
      for (F score : scores[i]) peak = Larger{}(peak, score);
      const F factor = seen[i].raise_peak(reduce_lanes(peak, 1, kThreadsPerQuery, Larger{}));
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        seen[i].total += scores[i][j] = seen[i].weight(scores[i][j]);
#pragma unroll
        for (int band = 0; band < Bands; ++band) mixed[band][i][j] *= factor;
      }
    }
    tiles.mix(mixed, scores, lines_of(v, call.v, batch, key_head, first_key, end), first_feature,
              call.value_width);
  }

  out += ((batch * call.heads.value + head) * call.queries + own_query) * call.value_width;
#pragma unroll
  for (int i = 0; i < N; ++i) {
    seen[i].total = reduce_lanes(seen[i].total, 1, kThreadsPerQuery, Plus{});
    const F scale = 1 / seen[i].divisor();
#pragma unroll
    for (int band = 0; band < Bands; ++band) {
      const int64 feature = first_feature + band * kKeyTile + across * 4;
      store(out + i * call.value_width + feature,
            make_pack<T, 4>([&](int j) { return convert<T>(mixed[band][i][j] * scale); }),
            own_query + i < call.queries ? live_places<4>(feature, call.value_width) : 0);
    }
  }
}

}  // namespace tp
