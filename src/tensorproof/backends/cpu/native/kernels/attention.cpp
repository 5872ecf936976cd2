// Attention in blocks of keys, with a running peak and total, so no score matrix is ever held.
// The last operand is the dense output.
#include "attention.h"

namespace tp::TP_ISA {
namespace {

// Queries lie across the lanes and keys down the rows. The softmax then never crosses lanes, and
// k and v only ever supply single factors, so neither is transposed.
template <class T>
struct Tiled : Attention<T> {
  using Base = Attention<T>;
  using Base::Base, Base::N, Base::kMasked, Base::queries, Base::width, Base::value_width;
  using typename Base::A, typename Base::V;
  static constexpr Index kPanel = kTileColumns<A>;
  static constexpr Index kQueries = 64, kKeys = 16 * kTileRows;
  static constexpr Index kPanels = kQueries / kPanel;

  const Index widest = rounded_up(larger(width, value_width), N);

  // The state of one panel of queries.
  struct Panel {
    A *queries, *mixed;  // [width][kPanel] and [value_width][kPanel]
    Index first, count;
    V peak[kTileVectors], total[kTileVectors];
  };

  template <class K>
  Matrix<A> widened_block(Matrix<K> block, Index count, Index columns, A* buffer) const {
    if constexpr (std::is_same_v<K, A>) {
      return block;
    } else {
      pack(buffer, widest, block, count, columns);
      return {buffer, widest, 1};
    }
  }

  // Turns scores into weights. The panel's first query sees the first `seen` keys.
  void weigh(Panel& panel, A* scores, Index present, Index seen, bool is_first) const {
    for (int i = 0; i * N < panel.count; ++i) {
      A* column = scores + i * N;
      const Index count = this->reach(i * N, present, seen);
      this->apply_causal_mask(column, kPanel, count, seen + i * N);
      const auto score = [&](Index at, auto)
                             TP_LAMBDA { return read<V>(column + at / N * kPanel); };
      const V peak = larger(fold_vectors<Peak<A>>(0, count * N, score), panel.peak[i]);
      const V shift = Base::shift_for(peak), decay = exp_of_small(panel.peak[i] - shift);
      const V total = fold_vectors<Sum<A>>(0, count * N, [&](Index at, auto n) TP_LAMBDA {
        const V weight = exp_of_small(score(at, n) - shift);
        write(column + at / N * kPanel, weight);
        return weight;
      });
      panel.peak[i] = peak;
      panel.total[i] = multiply_add(panel.total[i], decay, total);
      if (is_first) continue;
      for (A* at = panel.mixed + i * N; at < panel.mixed + value_width * kPanel; at += kPanel) {
        write(at, read<V>(at) * decay);
      }
    }
  }

  void start(Panel& panel, Matrix<T> q, A sink) const {
    pack(panel.queries, kPanel, q.from(panel.first, 0).transposed(), width, panel.count);
    for (int i = 0; i * N < panel.count; ++i) {
      panel.peak[i] = splat(sink);
      panel.total[i] = this->sink_weight(sink, panel.peak[i]);
      for (Index d = 0; d < width; ++d) {
        A* at = panel.queries + d * kPanel + i * N;
        write(at, read<V>(at) * this->scale);
      }
    }
    std::memset(panel.mixed, 0, value_width * kPanel * sizeof(A));
  }

  void finish(const Panel& panel, T* out, A* buffer) const {
    for (int i = 0; i * N < panel.count; ++i) {
      // The peak weighs 1, so only a query that saw nothing is raised, and its answer is 0.
      const V total = larger(splat(A(1)), panel.total[i]);
      for (Index d = 0; d < value_width; ++d) {
        A* at = panel.mixed + d * kPanel + i * N;
        write(at, read<V>(at) / total);
      }
    }
    out += panel.first * value_width;
    const Matrix<A> mixed{panel.mixed, 1, kPanel};
    if constexpr (std::is_same_v<T, A>) {
      if (value_width % N == 0) return pack(out, value_width, mixed, panel.count, value_width);
    }
    pack(buffer, widest, mixed, panel.count, value_width);
    unpack(Matrix<T>{out, value_width, 1}, buffer, widest, panel.count, value_width);
  }

  void attend(char* const* data, Index b, Index h, Index first, A* area) const {
    const auto take = [&](Index count) { return (area += count) - count; };
    A *scores = take(kKeys * kPanel), *mask_buffer = take(kKeys * kPanel);
    A *key_buffer = take(kKeys * widest), *value_buffer = take(kKeys * widest);
    const Index last = smaller(first + kQueries, queries), live = this->live_keys(data, b);
    Panel panels[kPanels];
    Panel* end = panels;
    for (Index i = first; i < last; i += kPanel, ++end) {
      end->queries = take(width * kPanel), end->mixed = take(value_width * kPanel);
      end->first = i, end->count = smaller(kPanel, last - i);
      start(*end, this->q.template of<T>(data[0], b, h), this->sink_of(data, h));
    }
    const Index begin = this->first_key(live, first), limit = this->key_limit(live, last - 1);
    for (Index block = begin; block < limit; block += kKeys) {
      if (block > begin) stop_if_asked();
      const Index present = smaller(kKeys, limit - block);
      Matrix<A> block_keys, block_values;
      this->with_keys(data, b, h / this->group, [&](auto k, auto v) TP_LAMBDA {
        block_keys = widened_block(k.from(block, 0), present, width, key_buffer);
        block_values = widened_block(v.from(block, 0), present, value_width, value_buffer);
      });
      for (Panel* panel = panels; panel < end; ++panel) {
        const Index key = larger(block, this->first_key(live, panel->first));
        const Index count =
            smaller(block + present, this->key_limit(live, panel->first + panel->count - 1)) - key;
        if (count <= 0) continue;
        const Matrix<A> keys = block_keys.from(key - block, 0);
        const Matrix<A> values = block_values.from(key - block, 0);
        const Index lanes = rounded_up(panel->count, N);
        const Index seen = this->key_limit(live, panel->first) - key;
        this->each_causal_tile(count, seen, [&](Index lane, Index j, Index length) TP_LAMBDA {
          multiply_panel(keys.from(j, 0), length, panel->queries + lane, kPanel, width,
                         scores + j * kPanel + lane, kPanel, lanes - lane, false);
          this->settle(scores + j * kPanel + lane, kPanel, length, lanes - lane);
        });
        if (this->has_mask) {
          this->apply_mask(scores, mask_buffer, kPanel, count, panel->count, data[3], b, h,
                           panel->first, key, true);
        }
        weigh(*panel, scores, count, seen, block == begin);
        this->each_causal_tile(count, seen, [&](Index lane, Index j, Index length) TP_LAMBDA {
          multiply_panel(values.from(j, 0).transposed(), value_width, scores + j * kPanel + lane,
                         kPanel, length, panel->mixed + lane, kPanel, lanes - lane, true);
        });
      }
    }
    T* out = as<T>(data[6]) + (b * this->heads + h) * queries * value_width;
    for (Panel* panel = panels; panel < end; ++panel) finish(*panel, out, key_buffer);
  }

  void run(char* const* data) const override {
    const Index blocks = blocks_of(kQueries, queries);
    const Index area_size = 2 * kKeys * (kPanel + widest) + kQueries * (width + value_width);
    const double cost = double(smaller(kQueries, queries)) * this->span(kQueries) *
                            ((width + value_width) / 16.0 + 2) +
                        1024;
    parallel_ranges(this->batches * this->heads * blocks, cost, [&](Index begin, Index end) {
      A* area = as<A>(scratch(area_size * sizeof(A)));
      for (Index i = begin; i < end; ++i) {
        attend(data, i / blocks / this->heads, i / blocks % this->heads, i % blocks * kQueries,
               area);
      }
    });
  }
};

// For decoding, where the time goes to reading the cache: keys lie across the lanes, and the heads
// of a group pass over their k and v together. Both have dense rows. The keys are cut into
// segments by their number alone, so that few heads still share out evenly between threads.
template <class T>
struct FewQueries : Attention<T> {
  using Base = Attention<T>;
  using Base::Base, Base::N, Base::kMasked, Base::queries, Base::width, Base::value_width,
      Base::group;
  using typename Base::A, typename Base::V;
  static constexpr Index kKeys = 512, kMostRows = 16, kMostSegments = 16, kSegmentUnit = 128;

  const Index q_stride = rounded_up(width, N), mixed_stride = rounded_up(value_width, N);

  struct Running {
    A peak = kMasked;
    double total = 0;
  };

  // What each segment has given each row of the output: [segments][all_rows], of `mixed_stride`.
  struct Partials {
    A* mixed;
    Running* running;
  };
  const Index all_rows = this->batches * this->heads * queries;

  static Index segment_of(Index count) {
    return rounded_up(blocks_of(kMostSegments, larger<Index>(count, 1)), kSegmentUnit);
  }

  void weigh(Running& row, A* scores, Index count, A* mixed) const {
    const A peak = larger(A(fold_row<Peak<A>>(scores, count)), row.peak);
    const V shift = Base::shift_for(splat(peak)), decay = exp_of_small(row.peak - shift);
    row.peak = peak;
    row.total = row.total * decay[0] + fold_terms<Sum<A>>(count, [&](Index at, auto n) TP_LAMBDA {
                  const V weight = exp_of_small(read<V>(scores + at, n) - shift);
                  write(scores + at, weight);
                  return weight;
                });
    for (Index at = 0; at < mixed_stride; at += N) write(mixed + at, read<V>(mixed + at) * decay);
  }

  // The rows are the queries of `head_count` heads of one group, from `first_head` on.
  void attend(char* const* data, Index b, Index first_head, Index head_count, Index segment,
              Partials partials, A* area) const {
    const Index rows = head_count * queries, live = this->live_keys(data, b);
    const Index first = this->first_key(live, 0), length = segment_of(live - first);
    const Index begin = first + segment * length, end = smaller(begin + length, live);
    const Index place = segment * all_rows + (b * this->heads + first_head) * queries;
    A *q = area, *scores = q + rows * q_stride, *mask_buffer = scores + rows * kKeys;
    A* mixed = partials.mixed + place * mixed_stride;
    for (Index h = 0; h < head_count; ++h) {
      pack(q + h * queries * q_stride, q_stride, this->q.template of<T>(data[0], b, first_head + h),
           queries, width);
    }
    for (Index at = 0; at < rows * q_stride; ++at) q[at] *= this->scale;
    std::memset(mixed, 0, rows * mixed_stride * sizeof(A));
    Running running[kMostRows];
    for (Index key = begin; key < end; key += kKeys) {
      if (key > begin) stop_if_asked();
      const Index count = smaller(kKeys, end - key);
      this->with_keys(data, b, first_head / group, [&](auto k, auto) TP_LAMBDA {
        multiply_by_rows(q, q_stride, rows, k.at(key, 0), k.down, count, width, scores, kKeys,
                         false);
      });
      for (Index row = 0; row < rows; ++row) {
        A* own = scores + row * kKeys;
        this->settle(own, N, blocks_of(N, count), N);
        if (this->has_mask) {
          this->apply_mask(own, mask_buffer, kKeys, 1, count, data[3], b,
                           first_head + row / queries, row % queries, key, false);
        }
        for (Index j = larger<Index>(this->key_limit(live, row % queries) - key, 0); j < count; ++j)
          own[j] = kMasked;
        const Index passed = smaller(this->first_key(live, row % queries) - key, count);
        for (Index j = 0; j < passed; ++j) own[j] = kMasked;
        weigh(running[row], own, count, mixed + row * mixed_stride);
      }
      this->with_keys(data, b, first_head / group, [&](auto, auto v) TP_LAMBDA {
        multiply_by_columns(Matrix<A>{scores, kKeys, 1}, rows, v.at(key, 0), v.down, value_width,
                            count, mixed, mixed_stride, true);
      });
    }
    std::memcpy(partials.running + place, running, rows * sizeof(Running));
  }

  void join(T* out, Index row, Index segments, Partials partials, A sink) const {
    const Running* running = partials.running + row;
    A peak = sink, shares[kMostSegments] = {};
    for (Index s = 0; s < segments; ++s)
      peak = larger(shares[s] = running[s * all_rows].peak, peak);
    for (Index s = 0; s < segments; s += N)
      write(shares + s, exp_of_small(read<V>(shares + s) - Base::shift_for(splat(peak))));
    double total = this->sink_weight(sink, splat(peak))[0];
    for (Index s = 0; s < segments; ++s) total += running[s * all_rows].total * shares[s];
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
    const Index units = this->batches * this->heads / group * segments;
    const Index wanted = blocks_of(blocks_of(units, thread_count()), group);
    const Index together = smaller(wanted, kMostRows / queries), parts = blocks_of(together, group);
    const Index area_size = together * queries * (q_stride + kKeys) + kKeys;
    const double cost = all_live / this->batches / segments * (width + value_width) *
                            (0.5 + together * queries / 8.0) +
                        1024;
    const Index mixed_bytes = segments * all_rows * mixed_stride * sizeof(A);
    const Block memory(mixed_bytes + segments * all_rows * sizeof(Running));
    const Partials partials{as<A>(memory.data), as<Running>(memory.data + mixed_bytes)};
    parallel_ranges(units * parts, cost, [&](Index begin, Index end) {
      A* area = as<A>(scratch(area_size * sizeof(A)));
      for (Index i = begin; i < end; ++i) {
        const Index inside = i / segments % parts * together,
                    head = i / segments / parts * group + inside;
        attend(data, head / this->heads, head % this->heads, smaller(together, group - inside),
               i % segments, partials, area);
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

extern const KernelEntry attention_kernels[] = {
    {"attention_tiled", for_floats<Tiled>}, {"attention_few_queries", for_floats<FewQueries>}, {}};

}  // namespace tp::TP_ISA
