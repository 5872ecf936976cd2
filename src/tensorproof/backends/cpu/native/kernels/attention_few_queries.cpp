// Attention for decoding, where the time goes to reading the cache. The queries of all the heads of
// a group are the rows of one pass over their k and v, which both have dense rows.
//
// Each 16 bytes of a vector, a part, belong to one row. A part of a key is repeated across the
// vector as it is loaded, so keys are never transposed, and a score is a sum within one part.
#include "attention.h"

namespace tp::TP_ISA {
namespace {

template <class A>
constexpr int kPart = 16 / sizeof(A);
constexpr int kParts = kVectorBytes / 16;

template <class A>
TP_INLINE Vec<A> in_every_part(const A* part) {
#if defined(__AVX512F__)
  return (Vec<A>)_mm512_broadcast_f32x4(read<__m128>(part));
#elif defined(__AVX2__)
  return (Vec<A>)_mm256_broadcast_ps(reinterpret_cast<const __m128*>(part));
#else
  return read<Vec<A>>(part);
#endif
}

// Within each part, the even or the odd lanes of one vector and then of the other.
template <int N, int Part, bool Odd>
struct Alternate {
  static constexpr int from(int lane) {
    return lane / Part * Part + 2 * lane % Part + Odd + (lane % Part >= Part / 2 ? N : 0);
  }
};

// Lane i of each part is the sum of that part of `terms[i]`.
template <class A, int Count = kPart<A>>
TP_INLINE Vec<A> sum_parts(const Vec<A>* terms) {
  if constexpr (Count == 1) {
    return terms[0];
  } else {
    const Vec<A> a = sum_parts<A, Count / 2>(terms), b = sum_parts<A, Count / 2>(terms + Count / 2);
    return shuffle<Alternate<kLanes<A>, kPart<A>, false>>(a, b) +
           shuffle<Alternate<kLanes<A>, kPart<A>, true>>(a, b);
  }
}

// Every lane gets the fold of its part.
template <class V, class Combine>
TP_INLINE V fold_parts(V v, Combine combine) {
  v = combine(v, shuffle<Neighbours<1>>(v, v));
  if constexpr (kPart<Element<V>> > 2) v = combine(v, shuffle<Neighbours<2>>(v, v));
  return v;
}

// The scores of two parts' worth of keys for `Vectors` vectors of rows. `queries` and `scores` have
// a part for each row, and then the next `stride` further on.
template <int Vectors, class A>
TP_INLINE void score_tile(const A* queries, Matrix<A> keys, Index width, A* scores, Index stride) {
  constexpr int N = kLanes<A>, S = kPart<A>;
  Vec<A> totals[Vectors][2 * S];
  TP_UNROLL for (int i = 0; i < Vectors * 2 * S; ++i) totals[i / (2 * S)][i % (2 * S)] = Vec<A>{};
  TP_ROLLED for (Index d = 0; d < width; d += S, queries += stride) {
    Vec<A> rows[Vectors];
    TP_UNROLL for (int v = 0; v < Vectors; ++v) rows[v] = read<Vec<A>>(queries + v * N);
    TP_UNROLL for (int j = 0; j < 2 * S; ++j) {
      const Vec<A> key = in_every_part(keys.data + j * keys.down + d);
      TP_UNROLL for (int v = 0; v < Vectors; ++v) totals[v][j] =
          multiply_add(rows[v], key, totals[v][j]);
    }
  }
  TP_UNROLL for (int i = 0; i < 2 * Vectors; ++i) {
    write(scores + i % 2 * stride + i / 2 * N, sum_parts<A>(totals[i / 2] + i % 2 * S));
  }
}

// Scores past `count`, to the end of the tile, are left with any value.
template <class A, class K>
TP_NOINLINE void score_block(const A* queries, Matrix<K> keys, Index count, Index width, A* scores,
                             Index stride, A* buffer, NextKeys& lookahead) {
  constexpr int N = kLanes<A>, S = kPart<A>, kVectors = kRegisters / 16;
  NextKeys ahead = lookahead;
  for (Index j = 0; j < count; j += 2 * S, scores += 2 * stride) {
    Matrix<A> tile{buffer, rounded_up(width, N), 1};
    const bool is_whole = j + 2 * S <= count;
    if (std::is_same_v<K, A> && is_whole && width % S == 0) {
      tile = {reinterpret_cast<A*>(keys.at(j, 0)), keys.down, 1};
    } else if (is_whole && keys.down == width && tile.down == width) {
      const K* run = keys.data + j * width;
      TP_ROLLED for (Index at = 0; at < 2 * S * width; at += 2 * S * N) {
        TP_UNROLL for (int i = 0; i < 2 * S * N; i += N)
            write(buffer + at + i, load_as<A>(run + at + i));
      }
    } else {
      for (Index row = 0; row < 2 * S; ++row)
        pack(tile.at(row, 0), tile.down, keys.from(smaller(j + row, count - 1), 0), 1, width);
    }
    for (Index at = 0; at < stride; at += kVectors * N) {
      ahead.step(), ahead.step();
      with_count<kVectors>((stride - at) / N, [&](auto vectors) TP_LAMBDA {
        score_tile<vectors>(queries + at, tile, width, scores + at, stride);
      });
    }
  }
  lookahead = ahead;
}

// mixed = mixed * decay + weights @ values, for `lanes` of each of `Vectors` vectors of columns.
template <int Rows, int Vectors, class A, class K, class Lanes>
TP_NOINLINE void mix_tile(const A* weights, Index stride, const A* decays, const K* values,
                          Index down, Index count, Matrix<A> mixed, Lanes lanes,
                          NextKeys& lookahead) {
  constexpr int N = kLanes<A>, S = kPart<A>;
  Vec<A> totals[Rows][Vectors];
  TP_UNROLL for (int i = 0; i < Rows * Vectors; ++i) totals[i / Vectors][i % Vectors] = Vec<A>{};
  const auto add = [&](const A* weight) TP_LAMBDA {
    Vec<A> value[Vectors];
    TP_UNROLL for (int v = 0; v < Vectors; ++v) value[v] = load_as<A>(values + v * N, lanes);
    values += down;
    TP_UNROLL for (int r = 0; r < Rows; ++r) {
      const Vec<A> factor = splat(weight[r * S]);
      TP_UNROLL for (int v = 0; v < Vectors; ++v) totals[r][v] =
          multiply_add(factor, value[v], totals[r][v]);
    }
  };
  NextKeys ahead = lookahead;
  for (; count >= S; count -= S, weights += stride) {
    ahead.step();
    TP_UNROLL for (int j = 0; j < S; ++j) add(weights + j);
  }
  lookahead = ahead;
  TP_ROLLED for (int j = 0; j < count; ++j) add(weights + j);
  TP_UNROLL for (int i = 0; i < Rows * Vectors; ++i) {
    const int r = i / Vectors, v = i % Vectors;
    A* at = mixed.data + r * mixed.down + v * N;
    write(at, multiply_add(read<Vec<A>>(at), splat(decays[r * S]), totals[r][v]));
  }
}

constexpr int kMixedRows = kRegisters / 8;

template <class A, class K>
TP_NOINLINE void mix_block(const A* weights, Index stride, const A* decays, Index rows,
                           Matrix<K> values, Index count, Index width, Matrix<A> mixed,
                           NextKeys& ahead) {
  constexpr int N = kLanes<A>, S = kPart<A>;
  for (Index row = 0; row < rows; row += kMixedRows) {
    with_count<kMixedRows>(rows - row, [&](auto height) TP_LAMBDA {
      Index at = 0;
      const auto tile = [&](auto vectors, auto lanes) TP_LAMBDA {
        mix_tile<decltype(height)::value, vectors>(weights + row * S, stride, decays + row * S,
                                                   values.data + at, values.down, count,
                                                   mixed.from(row, at), lanes, ahead);
        at += vectors * N;
      };
      while (at + 4 * N <= width) tile(std::integral_constant<int, 4>{}, Full{});
      if (at + 2 * N <= width) tile(std::integral_constant<int, 2>{}, Full{});
      while (at < width) tile(std::integral_constant<int, 1>{}, int(smaller<Index>(width - at, N)));
    });
  }
}

// The keys are cut into segments by their number alone, so that few heads still share out evenly
// between threads. No row's result depends on how many others there are.
template <class T>
struct FewQueries : Attention<T> {
  using Base = Attention<T>;
  using Base::Base, Base::N, Base::kMasked, Base::queries, Base::width, Base::value_width,
      Base::group;
  using typename Base::A, typename Base::V;
  static constexpr int S = kPart<A>;
  static constexpr Index kKeys = 64, kMostRows = 32, kMostSegments = 64, kShortestSegment = 256;

  const Index q_stride = rounded_up(width, N), mixed_stride = rounded_up(value_width, N);
  const Index group_rows = group * queries, all_rows = this->batches * this->heads * queries;

  // What each segment has given each row of the output: [segments][all_rows] of each.
  struct Partials {
    A *mixed, *peaks, *totals;
  };

  // Some rows of one group, and a segment of its keys.
  struct Task {
    Index b, key_head, row, rows, segment, live, begin, end;
  };

  static Index segment_of(Index count) {
    Index length = kShortestSegment;
    while (length * kMostSegments < count) length *= 2;
    return length;
  }

  // Gives `row` its part of each vector, from `count` consecutive values.
  static TP_INLINE void spread(A* to, Index stride, Index row, const A* from, Index count) {
    for (Index at = 0; at < count; at += S, to += stride) std::memcpy(to + row * S, from + at, 16);
  }

  void lay_out_queries(char* const* data, const Task& task, A* to, Index stride, A* buffer) const {
    if (task.rows * S < stride) std::memset(to, 0, blocks_of(S, width) * stride * sizeof(A));
    for (Index row = 0; row < task.rows; ++row) {
      const Index h = task.key_head * group + (task.row + row) / queries;
      const auto q = this->q.template of<T>(data[0], task.b, h);
      pack(buffer, q_stride, q.from((task.row + row) % queries, 0), 1, width);
      for (Index at = 0; at < width; at += N)
        write(buffer + at, read<V>(buffer + at) * this->scale);
      spread(to, stride, row, buffer, width);
    }
  }

  // Hides what the mask, the future and the window do, and what lies past `count` in the last part.
  void hide(char* const* data, const Task& task, Index key, Index count, A* scores, Index stride,
            A* entries) const {
    const Index padded_count = rounded_up(count, S);
    if (this->has_mask) {
      alignas(64) A own[kKeys];
      const bool is_shared = this->mask.head == 0 && (queries == 1 || this->mask.time == 0);
      for (Index row = 0; row < task.rows; ++row) {
        if (row == 0 || !is_shared) {
          this->read_mask(own, kKeys, 1, count, data[3], task.b,
                          task.key_head * group + (task.row + row) / queries,
                          (task.row + row) % queries, key, false);
        }
        spread(entries, stride, row, own, count);
      }
      for (Index at = 0; at < padded_count / S * stride; at += N)
        write(scores + at, this->masked(read<V>(scores + at), read<V>(entries + at)));
    }
    if (key + padded_count <= this->key_limit(task.live, 0) &&
        key >= this->first_key(task.live, queries - 1)) {
      return;
    }
    for (Index row = 0; row < task.rows; ++row) {
      const Index i = (task.row + row) % queries;
      const auto hide_keys = [&](Index from, Index to) TP_LAMBDA {
        for (Index j = from; j < to; ++j) scores[j / S * stride + row * S + j % S] = kMasked;
      };
      hide_keys(0, smaller(this->first_key(task.live, i) - key, count));
      hide_keys(larger<Index>(this->key_limit(task.live, i) - key, 0), padded_count);
    }
  }

  // Turns a column of `count` vectors of scores into weights, and gives the decay of earlier ones.
  static TP_INLINE V weigh(A* column, Index stride, Index count, V& peak, V& total) {
    const auto score = [&](Index at, auto) TP_LAMBDA { return read<V>(column + at / N * stride); };
    const V before = peak;
    peak = larger(fold_parts(fold_vectors<Peak<A>>(0, count * N, score), Peak<A>{}), before);
    const V shift = Base::shift_for(peak), decay = exp_of_small(before - shift);
    V sum{};
    for (A* at = column; at < column + count * stride; at += stride) {
      const V weight = exp_of_small(read<V>(at) - shift);
      write(at, weight);
      sum += weight;
    }
    total = multiply_add(total, decay, sum);
    return decay;
  }

  void attend(char* const* data, const Task& task, const Task* next, Partials partials,
              A* area) const {
    const Index stride = rounded_up(task.rows * S, N), vectors = stride / N;
    const Index place = task.segment * all_rows +
                        (task.b * this->heads + task.key_head * group) * queries + task.row;
    A *q = area, *scores = q + q_stride / S * stride, *entries = scores + kKeys / S * stride;
    A* buffer = entries + kKeys / S * stride;
    const Matrix<A> mixed{partials.mixed + place * mixed_stride, mixed_stride, 1};
    lay_out_queries(data, task, q, stride, buffer);
    std::memset(mixed.data, 0, task.rows * mixed_stride * sizeof(A));
    V peaks[kMostRows / kParts], totals[kMostRows / kParts];
    alignas(64) A decays[kMostRows * S];
    for (Index i = 0; i < vectors; ++i) peaks[i] = splat(kMasked), totals[i] = V{};
    const Index steps = kKeys / S *
                        (blocks_of(kRegisters / 16, vectors) +
                         blocks_of(kMixedRows, task.rows) * blocks_of(4 * N, value_width));
    for (Index key = task.begin; key < task.end; key += kKeys) {
      if (key > task.begin && (key - task.begin) % 1024 == 0) stop_if_asked();
      const Index count = smaller(kKeys, task.end - key), parts = blocks_of(S, count);
      NextKeys ahead;
      if (const Task* then = key + kKeys < task.end ? &task : next) {
        const Index from = then == next ? next->begin : key + kKeys;
        ahead = this->lookahead(data, then->b, then->key_head, from,
                                smaller(kKeys, then->end - from), steps);
      }
      this->with_keys(data, task.b, task.key_head, [&](auto k, auto) TP_LAMBDA {
        score_block(q, k.from(key, 0), count, width, scores, stride, buffer, ahead);
      });
      this->settle(scores, N, parts * vectors, N);
      hide(data, task, key, count, scores, stride, entries);
      for (Index i = 0; i < vectors; ++i)
        write(decays + i * N, weigh(scores + i * N, stride, parts, peaks[i], totals[i]));
      this->with_keys(data, task.b, task.key_head, [&](auto, auto v) TP_LAMBDA {
        mix_block(scores, stride, decays, task.rows, v.from(key, 0), count, value_width, mixed,
                  ahead);
      });
    }
    for (Index row = 0; row < task.rows; ++row) {
      partials.peaks[place + row] = peaks[row / kParts][row % kParts * S];
      partials.totals[place + row] = fold_parts(totals[row / kParts], Plus{})[row % kParts * S];
    }
  }

  void join(T* out, Index row, Index segments, Partials partials, A sink) const {
    A peak = sink, shares[kMostSegments] = {};
    for (Index s = 0; s < segments; ++s)
      peak = larger(shares[s] = partials.peaks[s * all_rows + row], peak);
    for (Index s = 0; s < segments; s += N)
      write(shares + s, exp_of_small(read<V>(shares + s) - Base::shift_for(splat(peak))));
    double total = this->sink_weight(sink, splat(peak))[0];
    for (Index s = 0; s < segments; ++s)
      total += double(partials.totals[s * all_rows + row]) * shares[s];
    each_vector<A>(value_width, [&](Index at, auto n) TP_LAMBDA {
      V sum{};
      for (Index s = 0; s < segments; ++s) {
        const V mixed = read<V>(partials.mixed + (s * all_rows + row) * mixed_stride + at);
        sum = multiply_add(mixed, splat(shares[s]), sum);
      }
      store(out + row * value_width + at, sum / A(larger(1.0, total)), n);
    });
  }

  void run(char* const* data) const override {
    double all_live = 0;
    Index segments = 1;
    for (Index b = 0; b < this->batches; ++b) {
      const Index live = this->live_keys(data, b);
      const Index count = live - this->first_key(live, 0);
      all_live += count;
      segments = larger(segments, blocks_of(segment_of(count), count));
    }
    const Index key_heads = this->heads / group, units = this->batches * key_heads * segments;
    const Index least = larger(blocks_of(units, thread_count()), blocks_of(kMostRows, group_rows));
    const Index together = rounded_up(blocks_of(least, group_rows), kParts);
    const Index shares = blocks_of(together, group_rows);
    const auto task_at = [&](Index i) {
      const Index unit = i / shares, head = unit / segments, row = i % shares * together;
      Task task{head / key_heads, head % key_heads, row, smaller(together, group_rows - row),
                unit % segments};
      task.live = this->live_keys(data, task.b);
      const Index first = this->first_key(task.live, 0), length = segment_of(task.live - first);
      task.begin = smaller(first + task.segment * length, task.live);
      task.end = smaller(task.begin + length, task.live);
      return task;
    };
    const Index area_size = together * (q_stride + 2 * kKeys) + 2 * S * q_stride;
    const double cost =
        all_live / this->batches / segments * (width + value_width) * (0.5 + together / 16.0) +
        1024;
    const Index count = segments * all_rows;
    const Block memory(count * (mixed_stride + 2) * sizeof(A));
    A* const mixed = as<A>(memory.data);
    const Partials partials{mixed, mixed + count * mixed_stride,
                            mixed + count * (mixed_stride + 1)};
    parallel_ranges(units * shares, cost, [&](Index begin, Index end) {
      A* area = as<A>(scratch(area_size * sizeof(A)));
      Task next = task_at(begin);
      for (Index i = begin; i < end; ++i) {
        // A thread's next range usually begins where this one ends.
        const Task task = next;
        const bool has_next = i + 1 < units * shares;
        if (has_next) next = task_at(i + 1);
        attend(data, task, has_next ? &next : nullptr, partials, area);
      }
    });
    parallel_ranges(all_rows, segments * value_width + 64.0, [&](Index begin, Index end) {
      for (Index row = begin; row < end; ++row) {
        const A sink = this->has_sinks ? this->sink_of(data, row / queries % this->heads) : kMasked;
        join(as<T>(data[6]), row, segments, partials, sink);
      }
    });
  }
};

}  // namespace

Kernel* attention_of_few_queries(const Request& request) { return for_floats<FewQueries>(request); }

}  // namespace tp::TP_ISA
