// Attention for few queries over many keys. The live keys are shared out between blocks, so that
// one query fills the chip, and a cache costs only what it holds.
#include "attention.cuh"

namespace tp {

// A thread group takes a key at a time, with `Packs` packs of its features for each member. With
// several parts, each leaves its unnormalised values in `partials` and its exponentials in `sums`.
template <class T, class K, int Packs>
__global__ void __launch_bounds__(kAttentionThreads, kFewBlocks)
    attention_decode(T* out, Wide<T>* partials, Exponentials<Wide<T>>* sums, const T* q, const K* k,
                     const K* v, const void* masks, const void* lengths, const void* sinks,
                     IndexChecker checker, Attention call, int64 threads_per_key, Divisor queries,
                     Divisor parts) {
  using F = Wide<T>;
  // A member has more than one pack only if its group is a whole warp.
  constexpr int V = kPack<K>, kKeysInFlight = 4 / Packs, kNextPack = 32 * V;
  const int group_size = int(threads_per_key), thread_groups = kAttentionThreads / group_size;
  const int feature = threadIdx.x % group_size * V, own_group = threadIdx.x / group_size;
  int64 batch = blockIdx.x;
  const int64 part = parts.divmod(batch);
  const int64 query = queries.divmod(batch), head = call.heads.divmod(batch);
  int64 key_head = head;
  call.heads_per_key.divmod(key_head);
  const int64 live = call.live_keys(lengths, batch, checker);
  const int64 begin = call.first_key_of(query, live), visible = call.keys_seen_by(query, live);
  int64 share = (visible > 0 ? visible - begin : 0) + parts.value - 1;
  parts.divmod(share);
  const int64 end = lesser(visible, begin + (part + 1) * share);

  q += call.q.at(batch, head) + query * call.q.time + feature * call.q.feature;
  k += call.k.at(batch, key_head) + feature * call.k.feature;
  v += call.v.at(batch, key_head) + feature * call.v.feature;
  const int64 mask_row = call.mask.at(batch, head) + query * call.mask.time;
  PackMask scored[Packs], mixes[Packs];
  Pack<T, V> asked[Packs];
#pragma unroll
  for (int p = 0; p < Packs; ++p) {
    scored[p] = live_places<V>(feature + p * kNextPack, call.width);
    mixes[p] = live_places<V>(feature + p * kNextPack, call.value_width);
    asked[p] = load<V>(q + p * kNextPack * call.q.feature, scored[p], call.q.feature);
  }

  F mixed[Packs * V] = {};
  auto seen = call.opening<F>(sinks, head, part == 0 && own_group == 0);
  for (int64 first = begin + part * share; first < end; first += kKeysInFlight * thread_groups) {
    Pack<K> keys[kKeysInFlight][Packs], values[kKeysInFlight][Packs];
#pragma unroll
    for (int i = 0; i < kKeysInFlight; ++i) {
      const int64 key = first + i * thread_groups + own_group;
#pragma unroll
      for (int p = 0; p < Packs; ++p) {
        keys[i][p] = load<V>(k + key * call.k.time + p * kNextPack * call.k.feature,
                             key < end ? scored[p] : 0, call.k.feature);
        values[i][p] = load<V>(v + key * call.v.time + p * kNextPack * call.v.feature,
                               key < end ? mixes[p] : 0, call.v.feature);
      }
    }
    F scores[kKeysInFlight], peak = -infinity<F>();
#pragma unroll
    for (int i = 0; i < kKeysInFlight; ++i) {
      const int64 key = first + i * thread_groups + own_group;
      F score = 0;
#pragma unroll
      for (int j = 0; j < Packs * V; ++j)
        score = math::fma(widen(asked[j / V][j % V]), widen(keys[i][j / V][j % V]), score);
      score = call.scaled(reduce_lanes(score, 1, group_size, Plus{}));
      if (call.cap != 0) score = call.over_cap(score) * F(call.cap);
      if (masks && key < end) score = call.masked(score, masks, mask_row + key * call.mask.feature);
      scores[i] = key < end ? score : -infinity<F>();
      peak = Larger{}(peak, scores[i]);
    }
    const F factor = seen.raise_peak(peak);
#pragma unroll
    for (F& one : mixed) one *= factor;
#pragma unroll
    for (int i = 0; i < kKeysInFlight; ++i) {
      const F weight = seen.weight(scores[i]);
      seen.total += weight;
#pragma unroll
      for (int j = 0; j < Packs * V; ++j)
        mixed[j] = math::fma(weight, widen(values[i][j / V][j % V]), mixed[j]);
    }
  }

  const F factor = seen.raise_peak(reduce_across_groups(seen.peak, group_size, Larger{}));
  seen.total = reduce_across_groups(seen.total, group_size, Plus{});
#pragma unroll
  for (F& one : mixed) one = reduce_across_groups(one * factor, group_size, Plus{});
  if (own_group > 0) return;
  if (parts.value > 1 && threadIdx.x == 0) sums[blockIdx.x] = seen;
#pragma unroll
  for (int p = 0; p < Packs; ++p) {
    const int64 at = blockIdx.x * call.value_width + feature + p * kNextPack;
    if (parts.value == 1) {
      store(out + at,
            make_pack<T, V>([&](int j) { return convert<T>(mixed[p * V + j] / seen.divisor()); }),
            mixes[p]);
    } else {
      store(partials + at, make_pack<F, V>([&](int j) { return mixed[p * V + j]; }), mixes[p]);
    }
  }
}

// A thread for each output element.
template <class T>
__global__ void __launch_bounds__(kThreads)
    attention_join(T* out, const Wide<T>* partials, const Exponentials<Wide<T>>* sums, int64 rows,
                   int64 parts, Divisor value_width) {
  using F = Wide<T>;
  int64 row = thread_number();
  const int64 feature = value_width.divmod(row);
  if (row >= rows) return;
  auto all = Exponentials<F>::none();
  for (int64 n = row * parts; n < (row + 1) * parts; ++n) {
    all.peak = Larger{}(all.peak, sums[n].peak);
  }
  F mixed = 0;
  for (int64 n = row * parts; n < (row + 1) * parts; ++n) {
    auto one = sums[n];
    mixed = math::fma(one.raise_peak(all.peak), partials[n * value_width.value + feature], mixed);
    all.total += one.total;
  }
  out[thread_number()] = convert<T>(mixed / all.divisor());
}

}  // namespace tp
