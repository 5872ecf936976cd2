// Attention for few queries over many keys. The live keys are shared out between blocks, so that
// one query fills the chip, and a cache costs only what it holds.
#include "attention.cuh"

namespace tp {

// A thread group takes a key at a time, with a pack of its features for each member. With several
// parts, each leaves its unnormalised values in `partials` and its exponentials in `sums`.
template <class T>
__global__ void __launch_bounds__(kAttentionThreads, kFewBlocks)
    attention_decode(T* out, Wide<T>* partials, Exponentials<Wide<T>>* sums, const T* q, const T* k,
                     const T* v, const void* masks, const void* lengths, IndexChecker checker,
                     Attention call, int64 threads_per_key, Divisor queries, Divisor parts) {
  using F = Wide<T>;
  constexpr int V = kPack<T>, kKeysInFlight = 4;
  const int group_size = int(threads_per_key), thread_groups = kAttentionThreads / group_size;
  const int feature = threadIdx.x % group_size * V, own_group = threadIdx.x / group_size;
  int64 batch = blockIdx.x;
  const int64 part = parts.divmod(batch), row = batch;
  const int64 query = queries.divmod(batch), head = call.heads.divmod(batch);
  int64 key_head = head;
  call.heads_per_key.divmod(key_head);
  const int64 visible = call.keys_seen_by(query, call.live_keys(lengths, batch, checker));
  int64 share = (visible > 0 ? visible : 0) + parts.value - 1;
  parts.divmod(share);
  const int64 end = lesser(visible, (part + 1) * share);

  const PackMask scored = live_places<V>(feature, call.width);
  const PackMask mixes = live_places<V>(feature, call.value_width);
  q += call.q.at(batch, head) + query * call.q.time + feature * call.q.feature;
  k += call.k.at(batch, key_head) + feature * call.k.feature;
  v += call.v.at(batch, key_head) + feature * call.v.feature;
  const int64 mask_row = call.mask.at(batch, head) + query * call.mask.time;
  const Pack<T> asked = load<V>(q, scored, call.q.feature);

  F mixed[V] = {};
  auto seen = Exponentials<F>::none();
  for (int64 first = part * share; first < end; first += kKeysInFlight * thread_groups) {
    Pack<T> keys[kKeysInFlight], values[kKeysInFlight];
#pragma unroll
    for (int i = 0; i < kKeysInFlight; ++i) {
      const int64 key = first + i * thread_groups + own_group;
      keys[i] = load<V>(k + key * call.k.time, key < end ? scored : 0, call.k.feature);
      values[i] = load<V>(v + key * call.v.time, key < end ? mixes : 0, call.v.feature);
    }
    F scores[kKeysInFlight], peak = -infinity<F>();
#pragma unroll
    for (int i = 0; i < kKeysInFlight; ++i) {
      const int64 key = first + i * thread_groups + own_group;
      F score = 0;
#pragma unroll
      for (int j = 0; j < V; ++j) score = math::fma(widen(asked[j]), widen(keys[i][j]), score);
      score = call.scaled(reduce_lanes(score, 1, group_size, Plus{}));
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
      for (int j = 0; j < V; ++j) mixed[j] = math::fma(weight, widen(values[i][j]), mixed[j]);
    }
  }

  const F factor = seen.raise_peak(reduce_across_groups(seen.peak, group_size, Larger{}));
  seen.total = reduce_across_groups(seen.total, group_size, Plus{});
#pragma unroll
  for (F& one : mixed) one = reduce_across_groups(one * factor, group_size, Plus{});
  if (own_group > 0) return;
  if (parts.value == 1) {
    store(out + row * call.value_width + feature,
          make_pack<T, V>([&](int j) { return convert<T>(mixed[j] / seen.divisor()); }), mixes);
    return;
  }
  if (threadIdx.x == 0) sums[blockIdx.x] = seen;
  store(partials + blockIdx.x * call.value_width + feature,
        make_pack<F, V>([&](int j) { return mixed[j]; }), mixes);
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
