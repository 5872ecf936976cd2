// Products of tiles of queries and keys, for attention and its gradients.
#pragma once

#include "attention.cuh"

namespace tp {

constexpr int kKeyTile = 64;
// A thread holds the scores of four neighbouring keys for several neighbouring queries. The
// threads of one query are half a warp.
constexpr int kThreadsPerQuery = kKeyTile / 4;
template <class F>
constexpr int kQueriesPerThread = sizeof(F) == 4 ? 8 : 4;
template <class F>
constexpr int kQueryTile = kQueriesPerThread<F> * kAttentionThreads / kThreadsPerQuery;
// The features, or the keys, that are staged in shared memory at a time.
template <class F>
constexpr int kStage = sizeof(F) == 4 ? 32 : 16;

// One head's queries, keys or values from some time on. Those from `count` on read as zeros.
template <class T>
struct Lines {
  const T* first;
  int64 time_step, feature_step, count;
};

template <class T>
TP_DEVICE Lines<T> lines_of(const T* x, const HeadSteps& steps, int64 batch, int64 head,
                            int64 first, int64 end) {
  return {x + steps.at(batch, head) + first * steps.time, steps.time, steps.feature, end - first};
}

// Reads a [Times, Features] corner of `lines`, with zeros past `width`, and hands each element to
// `put(time, feature, value)`. Neighbouring threads take neighbouring places along the axis that is
// dense in shared memory.
template <int Times, int Features, bool TimeIsDense, class T, class Put>
TP_DEVICE void stage(const Lines<T>& lines, int first_time, int64 first_feature, int64 width,
                     Put put) {
  const T* corner = lines.first + first_time * lines.time_step + first_feature * lines.feature_step;
  const int64 times = lines.count - first_time, features = width - first_feature;
  constexpr int V = kPack<T>, kPacks = Features / V;
#pragma unroll 4  // more loads in flight would spill the widest tile's sums
  for (int first = 0; first < Times * kPacks; first += kAttentionThreads) {
    const int n = first + threadIdx.x;
    const int time = TimeIsDense ? n % Times : n / kPacks;
    const int feature = (TimeIsDense ? n / Times : n % kPacks) * V;
    const auto pack =
        load<V>(corner + time * lines.time_step + feature * lines.feature_step,
                time < times ? live_places<V>(feature, features) : 0, lines.feature_step);
#pragma unroll
    for (int j = 0; j < V; ++j) put(time, feature + j, widen(pack[j]));
  }
}

template <class F, int N>
struct alignas(16) Run {
  F of[N];
};

// sums[i][j] += left[i] * right[j]
template <class F, int N>
TP_DEVICE void add_products(F (&sums)[N][4], const Run<F, N>& left, const Run<F, 4>& right) {
#pragma unroll
  for (int i = 0; i < N; ++i) {
#pragma unroll
    for (int j = 0; j < 4; ++j) sums[i][j] = math::fma(left.of[i], right.of[j], sums[i][j]);
  }
}

// Where a tile of scores lies.
struct Corner {
  int64 batch, head, live, first_query, first_key;
};

// A block's shared memory, and the work that goes through it.
template <class F, int Bands>
struct Tiles {
  static constexpr int N = kQueriesPerThread<F>, kGroups = kQueryTile<F> / N, S = kStage<F>;
  union {
    struct {
      Run<F, N> left[S][kGroups];
      Run<F, 4> right[S][kThreadsPerQuery];
    } scoring;
    Run<F, 4> values[S][Bands * kThreadsPerQuery];
  };
  // Key `4 * across + j` is kept in row `16 * j + across`, and a spare group spreads the banks.
  Run<F, N> weights[kKeyTile][kGroups + 1];

  TP_DEVICE static int across() { return threadIdx.x % kThreadsPerQuery; }
  TP_DEVICE static int down() { return threadIdx.x / kThreadsPerQuery; }

  // sums += left @ right.T
  template <class T, class K>
  TP_DEVICE void multiply(F (&sums)[N][4], const Lines<T>& left, const Lines<K>& right,
                          int64 width) {
    for (int64 done = 0; done < width; done += S) {
      __syncthreads();
      stage<kQueryTile<F>, S, true>(left, 0, done, width, [&](int time, int d, F x) {
        scoring.left[d][time / N].of[time % N] = x;
      });
      stage<kKeyTile, S, true>(right, 0, done, width, [&](int time, int d, F x) {
        scoring.right[d][time / 4].of[time % 4] = x;
      });
      __syncthreads();
#pragma unroll 4
      for (int d = 0; d < S; ++d) {
        add_products(sums, scoring.left[d][down()], scoring.right[d][across()]);
      }
    }
  }

  TP_DEVICE F& own_weight(int i, int j) {
    return weights[kThreadsPerQuery * j + across()][down()].of[i];
  }

  // Turns each q . k into a score, which is -inf where the query does not see the key. Under a cap
  // it leaves what `pass_through_cap` needs, until the next `mix`.
  template <bool KeysRunDown>
  TP_DEVICE void score(F (&scores)[N][4], const Attention& call, const void* masks,
                       const Corner& at) {
    const auto within_tile = [](int64 n) {
      return int(n < -kKeyTile ? -kKeyTile : lesser<int64>(n, kKeyTile));
    };
    const int queries = within_tile(call.queries - at.first_query);
    const int keys = within_tile(at.live - at.first_key);
    const int lead = call.causal
                         ? within_tile(at.live - call.queries + at.first_query - at.first_key)
                         : kKeyTile;
    const int trail =
        within_tile(at.live - call.queries + at.first_query - at.first_key - call.window);
    const auto query = [](int n) {
      return KeysRunDown ? 4 * across() + n % 4 : N * down() + n / 4;
    };
    const auto key = [](int n) { return KeysRunDown ? N * down() + n / 4 : 4 * across() + n % 4; };
    const auto is_seen = [&](int n) {
      return query(n) < queries && key(n) < keys && key(n) <= query(n) + lead &&
             key(n) > query(n) + trail;
    };
#pragma unroll
    for (int n = 0; n < 4 * N; ++n) {
      F& one = scores[n / 4][n % 4];
      one = is_seen(n) ? call.scaled(one) : -infinity<F>();
    }
    if (!masks && call.cap == 0) return;
    // A loop can index shared memory and not registers, so the code for a cap or a mask exists
    // once.
    __syncthreads();
#pragma unroll
    for (int n = 0; n < 4 * N; ++n) own_weight(n / 4, n % 4) = scores[n / 4][n % 4];
    if (call.cap != 0) {
#pragma unroll 1
      for (int n = 0; n < 4 * N; ++n)
        own_weight(n / 4, n % 4) = call.over_cap(own_weight(n / 4, n % 4));
#pragma unroll
      for (int n = 0; n < 4 * N; ++n) {
        F &one = scores[n / 4][n % 4], &shared = own_weight(n / 4, n % 4);
        const bool is_hidden = one == -infinity<F>();
        one = shared;
        shared = is_hidden ? -infinity<F>() : one * F(call.cap);
      }
    }
#pragma unroll 1
    for (int n = 0; masks && n < 4 * N; ++n) {
      if (!is_seen(n)) continue;
      const int64 place = call.mask.at(at.batch, at.head) +
                          (at.first_query + query(n)) * call.mask.time +
                          (at.first_key + key(n)) * call.mask.feature;
      own_weight(n / 4, n % 4) = call.masked(own_weight(n / 4, n % 4), masks, place);
    }
#pragma unroll
    for (int n = 0; n < 4 * N; ++n) {
      const F over_cap = scores[n / 4][n % 4];
      scores[n / 4][n % 4] = own_weight(n / 4, n % 4);
      if (call.cap != 0) own_weight(n / 4, n % 4) = over_cap;
    }
  }

  // Multiplies the gradient of each score by the cap's slope there.
  TP_DEVICE void pass_through_cap(F (&gradients)[N][4], const Attention& call) {
    if (call.cap == 0) return;
#pragma unroll
    for (int n = 0; n < 4 * N; ++n) {
      const F over_cap = own_weight(n / 4, n % 4), slope = (1 - over_cap) * (1 + over_cap);
      gradients[n / 4][n % 4] *= slope > 0 ? slope : 0;  // a masked key's may be NaN
    }
  }

  // sums += shares @ lines, for the bands of features from `first_feature` on.
  template <class T>
  TP_DEVICE void mix(F (&sums)[Bands][N][4], const F (&shares)[N][4], const Lines<T>& lines,
                     int64 first_feature, int64 width) {
    __syncthreads();
#pragma unroll
    for (int n = 0; n < 4 * N; ++n) own_weight(n / 4, n % 4) = shares[n / 4][n % 4];
    for (int done = 0; done < kKeyTile && done < lines.count; done += S) {
      if (done > 0) __syncthreads();
      stage<S, Bands * kKeyTile, false>(
          lines, done, first_feature, width,
          [&](int time, int d, F x) { values[time][d / 4].of[d % 4] = x; });
      __syncthreads();
#pragma unroll 4
      for (int n = 0; n < S; ++n) {
        const Run<F, N> own = weights[kThreadsPerQuery * (n % 4) + (done + n) / 4][down()];
#pragma unroll
        for (int band = 0; band < Bands; ++band) {
          add_products(sums[band], own, values[n][band * kThreadsPerQuery + across()]);
        }
      }
    }
  }
};

}  // namespace tp
