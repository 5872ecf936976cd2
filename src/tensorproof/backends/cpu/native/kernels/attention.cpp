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
  using Base::Base, Base::N, Base::kHidden, Base::queries, Base::width, Base::value_width;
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

  Matrix<A> widened_block(Matrix<T> block, Index count, Index columns, A* buffer) const {
    if constexpr (std::is_same_v<T, A>) {
      return block;
    } else {
      pack(buffer, widest, block, count, columns);
      return {buffer, widest, 1};
    }
  }

  // Turns scores into weights. The panel's first query sees the first `seen` keys.
  void weigh(Panel& panel, A* scores, Index count, Index seen) const {
    for (int i = 0; i * N < panel.count; ++i, seen += N) {
      A* column = scores + i * N;
      this->hide_future(column, kPanel, count, seen);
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
      for (A* at = panel.mixed + i * N; at < panel.mixed + value_width * kPanel; at += kPanel) {
        write(at, read<V>(at) * decay);
      }
    }
  }

  void start(Panel& panel, Matrix<T> q) const {
    pack(panel.queries, kPanel, q.from(panel.first, 0).transposed(), width, panel.count);
    for (int i = 0; i * N < panel.count; ++i) {
      panel.peak[i] = splat(kHidden);
      panel.total[i] = V{};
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
    pack(buffer, widest, Matrix<A>{panel.mixed, 1, kPanel}, panel.count, value_width);
    unpack(Matrix<T>{out + panel.first * value_width, value_width, 1}, buffer, widest, panel.count,
           value_width);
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
      start(*end, this->q.template of<T>(data[0], b, h));
    }
    const Matrix<T> k = this->k.template of<T>(data[1], b, h / this->group);
    const Matrix<T> v = this->v.template of<T>(data[2], b, h / this->group);
    for (Index key = 0, limit = this->horizon(live, last - 1); key < limit; key += kKeys) {
      const Index present = smaller(kKeys, limit - key);
      const Matrix<A> keys = widened_block(k.from(key, 0), present, width, key_buffer);
      const Matrix<A> values = widened_block(v.from(key, 0), present, value_width, value_buffer);
      for (Panel* panel = panels; panel < end; ++panel) {
        const Index count =
            smaller(present, this->horizon(live, panel->first + panel->count - 1) - key);
        if (count <= 0) continue;
        const Index lanes = rounded_up(panel->count, N);
        multiply_panel(keys, count, panel->queries, kPanel, width, scores, kPanel, lanes, false);
        if (this->has_mask) {
          this->apply_mask(scores, mask_buffer, kPanel, count, panel->count, data[3], b, h,
                           panel->first, key, true);
        }
        weigh(*panel, scores, count, this->horizon(live, panel->first) - key);
        multiply_panel(values.transposed(), value_width, scores, kPanel, count, panel->mixed,
                       kPanel, lanes, true);
      }
    }
    T* out = as<T>(data[5]) + (b * this->heads + h) * queries * value_width;
    for (Panel* panel = panels; panel < end; ++panel) finish(*panel, out, key_buffer);
  }

  void run(char* const* data) const override {
    const Index blocks = blocks_of(kQueries, queries);
    const Index area_size = 2 * kKeys * (kPanel + widest) + kQueries * (width + value_width);
    const double cost =
        double(smaller(kQueries, queries)) * this->keys * ((width + value_width) / 16.0 + 2) + 1024;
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
// of a group pass over their k and v together. Both have dense rows.
template <class T>
struct FewQueries : Attention<T> {
  using Base = Attention<T>;
  using Base::Base, Base::N, Base::kHidden, Base::queries, Base::width, Base::value_width,
      Base::group;
  using typename Base::A, typename Base::V;
  static constexpr Index kKeys = 512, kMostRows = 16;

  const Index q_stride = rounded_up(width, N), mixed_stride = rounded_up(value_width, N);

  struct Running {
    A peak = kHidden;
    double total = 0;
  };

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
  void attend(char* const* data, Index b, Index first_head, Index head_count, A* area) const {
    const Index rows = head_count * queries, live = this->live_keys(data, b);
    A *q = area, *mixed = q + rows * q_stride, *scores = mixed + rows * mixed_stride;
    A* mask_buffer = scores + rows * kKeys;
    for (Index h = 0; h < head_count; ++h) {
      pack(q + h * queries * q_stride, q_stride, this->q.template of<T>(data[0], b, first_head + h),
           queries, width);
    }
    for (Index at = 0; at < rows * q_stride; ++at) q[at] *= this->scale;
    std::memset(mixed, 0, rows * mixed_stride * sizeof(A));
    const Matrix<T> k = this->k.template of<T>(data[1], b, first_head / group);
    const Matrix<T> v = this->v.template of<T>(data[2], b, first_head / group);
    Running running[kMostRows];
    for (Index key = 0; key < live; key += kKeys) {
      const Index count = smaller(kKeys, live - key);
      multiply_by_rows(q, q_stride, rows, k.at(key, 0), k.down, count, width, scores, kKeys, false);
      for (Index row = 0; row < rows; ++row) {
        A* own = scores + row * kKeys;
        if (this->has_mask) {
          this->apply_mask(own, mask_buffer, kKeys, 1, count, data[3], b,
                           first_head + row / queries, row % queries, key, false);
        }
        for (Index j = larger<Index>(this->horizon(live, row % queries) - key, 0); j < count; ++j)
          own[j] = kHidden;
        weigh(running[row], own, count, mixed + row * mixed_stride);
      }
      multiply_by_columns(Matrix<A>{scores, kKeys, 1}, rows, v.at(key, 0), v.down, value_width,
                          count, mixed, mixed_stride, true);
    }
    T* out = as<T>(data[5]) + (b * this->heads + first_head) * queries * value_width;
    for (Index row = 0; row < rows; ++row) {
      const A total = A(larger(1.0, running[row].total));
      each_vector<A>(value_width, [&](Index at, auto n) TP_LAMBDA {
        store(out + row * value_width + at, read<V>(mixed + row * mixed_stride + at) / total, n);
      });
    }
  }

  void run(char* const* data) const override {
    const Index groups = this->batches * this->heads / group;
    const Index wanted = blocks_of(blocks_of(groups, thread_count()), group);
    const Index together = smaller(wanted, kMostRows / queries), parts = blocks_of(together, group);
    const Index area_size = together * queries * (q_stride + mixed_stride + kKeys) + kKeys;
    double live = 0;
    for (Index b = 0; b < this->batches; ++b) live += this->live_keys(data, b);
    const double cost =
        live / this->batches * (width + value_width) * (0.5 + together * queries / 8.0) + 1024;
    parallel_ranges(groups * parts, cost, [&](Index begin, Index end) {
      A* area = as<A>(scratch(area_size * sizeof(A)));
      for (Index i = begin; i < end; ++i) {
        const Index inside = i % parts * together, head = i / parts * group + inside;
        attend(data, head / this->heads, head % this->heads, smaller(together, group - inside),
               area);
      }
    });
  }
};

}  // namespace

extern const KernelEntry attention_kernels[] = {
    {"attention_tiled", for_floats<Tiled>}, {"attention_few_queries", for_floats<FewQueries>}, {}};

}  // namespace tp::TP_ISA
