// The register tiles that matmul and attention are made of, and the packing that feeds them.
#pragma once

#include "../simd/lanes.h"
#include "common.h"

namespace tp::TP_ISA {

// The totals fill three quarters of the registers, and the operands the rest.
constexpr int kTileRows = 6;
constexpr int kTileVectors = kRegisters / 8;
template <class A>
constexpr Index kTileColumns = kTileVectors * kLanes<A>;

// Element (row, column) is at `data[row * down + column * across]`.
template <class T>
struct Matrix {
  T* data;
  Index down, across;

  TP_INLINE T* at(Index row, Index column) const { return data + row * down + column * across; }
  TP_INLINE Matrix from(Index row, Index column) const { return {at(row, column), down, across}; }
  TP_INLINE Matrix transposed() const { return {data, across, down}; }
};

// Calls `visit` with `count`, which is from 1 to Most, as a compile-time constant.
template <int Most, class Visit>
TP_INLINE void with_count(Index count, Visit visit) {
  if constexpr (Most > 1) {
    if (count < Most) return with_count<Most - 1>(count, visit);
  }
  visit(std::integral_constant<int, Most>{});
}

// Copies a block into rows of A that are `stride` apart, with zeros to the end of the last vector.
template <class A, class T>
void pack(A* to, Index stride, Matrix<T> from, Index rows, Index columns) {
  constexpr int N = kLanes<A>;
  if (from.across == 1) {
    for (Index row = 0; row < rows; ++row) {
      const T* source = from.at(row, 0);
      each_vector<A>(columns, [&](Index at, auto n) TP_LAMBDA {
        write(to + row * stride + at, load_as<A>(source + at, n));
      });
    }
    return;
  }
  if (from.down == 1) {
    for (Index column = 0; column < columns; column += N) {
      const Index present = smaller<Index>(N, columns - column);
      each_vector<A>(rows, [&](Index row, auto n) TP_LAMBDA {
        Vec<A> square[N];
        TP_UNROLL for (int i = 0; i < N; ++i) {
          square[i] = i < present ? load_as<A>(from.at(row, column + i), n) : Vec<A>{};
        }
        transpose(square);
        TP_UNROLL for (int i = 0; i < N; ++i) {
          if (std::is_same_v<decltype(n), Full> || row + i < rows) {
            write(to + (row + i) * stride + column, square[i]);
          }
        }
      });
    }
    return;
  }
  for (Index row = 0; row < rows; ++row) {
    A* target = to + row * stride;
    for (Index column = 0; column < columns; ++column)
      target[column] = cast<A>(*from.at(row, column));
    for (Index column = columns; column % N != 0; ++column) target[column] = 0;
  }
}

// Rounds a block with dense rows into an output of any strides.
template <class T, class A>
void unpack(Matrix<T> to, const A* from, Index stride, Index rows, Index columns) {
  for (Index row = 0; row < rows; ++row, from += stride) {
    if (to.across == 1) {
      cast_run(to.at(row, 0), from, columns);
    } else {
      for (Index column = 0; column < columns; ++column)
        *to.at(row, column) = cast<T>(from[column]);
    }
  }
}

struct MultiplyAdd {
  static constexpr bool kRounds = false;

  template <class V>
  TP_INLINE V operator()(V a, V b, V total) const {
    return multiply_add(a, b, total);
  }
};

// The compiler moves nothing across this. It would else hoist loads until the totals spill.
TP_INLINE void keep_order() {
#if defined(__x86_64__)
  asm volatile("" :);
#endif
}

// The totals of Rows rows by Vectors vectors of columns, in registers.
template <int Rows, int Vectors, class A>
struct Tile {
  static constexpr int N = kLanes<A>;
  Vec<A> totals[Rows][Vectors];

  TP_INLINE Tile() {
    TP_UNROLL for (int r = 0; r < Rows; ++r) {
      TP_UNROLL for (int v = 0; v < Vectors; ++v) totals[r][v] = Vec<A>{};
    }
  }

  // Adds a @ b, of which whole vectors are read.
  template <class Step, class Left, class B>
  TP_INLINE void add_products(Matrix<Left> a, const B* b, Index b_stride, Index depth,
                              Index b_ahead = 0) {
    TP_ROLLED for (Index k = 0; k < depth; ++k) {
      Vec<A> row[Vectors];
      TP_UNROLL for (int v = 0; v < Vectors; ++v) {
        if (b_ahead && v * N * sizeof(B) % 64 == 0) prefetch(b + k * b_stride + v * N, b_ahead);
        row[v] = load_as<A>(b + k * b_stride + v * N);
      }
      TP_UNROLL for (int r = 0; r < Rows; ++r) {
        const Vec<A> factor = splat(read<A>(a.at(r, k)));
        TP_UNROLL for (int v = 0; v < Vectors; ++v) totals[r][v] =
            Step{}(factor, row[v], totals[r][v]);
        keep_order();
      }
    }
  }

  // Calls `visit(row, vector, lanes)` on each total, of a tile that has this many columns.
  template <class Visit>
  TP_INLINE void each(Index columns, Visit visit) const {
    const auto all = [&](auto last) TP_LAMBDA {
      TP_UNROLL for (int r = 0; r < Rows; ++r) {
        TP_UNROLL for (int v = 0; v < Vectors - 1; ++v) visit(r, v, Full{});
        visit(r, Vectors - 1, last);
      }
    };
    columns == Vectors* N ? all(Full{}) : all(int(columns - (Vectors - 1) * N));
  }

  TP_INLINE void add(const A* c, Index stride, Index columns) {
    each(columns, [&](int r, int v, auto n) TP_LAMBDA {
      totals[r][v] += read<Vec<A>>(c + r * stride + v * N, n);
      keep_order();
    });
  }

  TP_INLINE void write_to(A* c, Index stride, Index columns) const {
    each(columns,
         [&](int r, int v, auto n) TP_LAMBDA { write(c + r * stride + v * N, totals[r][v], n); });
  }
};

// c = a @ b, or c += a @ b, for Rows rows and Vectors vectors of columns. Whole vectors of b are
// read, and `columns` of c are touched.
template <int Rows, int Vectors, class Step = MultiplyAdd, class A, class B>
TP_INLINE void outer_tile(Matrix<A> a, const B* b, Index b_stride, Index depth, A* c,
                          Index c_stride, Index columns, bool adds, Index b_ahead) {
  // A short tile would end before the lines came.
  if (depth > 64) {
    TP_ROLLED for (int r = 0; r < Rows; ++r) {
      TP_UNROLL for (int at = 0; at < Vectors * kVectorBytes; at += 64)
          prefetch<true, 3>(c + r * c_stride, at);
    }
  }
  Tile<Rows, Vectors, A> tile;
  tile.template add_products<Step>(a, b, b_stride, depth, b_ahead);
  if (adds) tile.add(c, c_stride, columns);
  tile.write_to(c, c_stride, columns);
}

// The product with a panel: up to kTileColumns columns, in rows of A padded to whole vectors.
template <class Step, class A>
void multiply_panel_by(Matrix<A> a, Index rows, const A* panel, Index panel_stride, Index depth,
                       A* c, Index c_stride, Index columns, bool adds) {
  with_count<kTileVectors>(blocks_of(kLanes<A>, columns), [&](auto vectors) {
    for (Index row = 0; row < rows; row += kTileRows) {
      with_count<kTileRows>(rows - row, [&](auto height) TP_NOINLINE {
        outer_tile<height, decltype(vectors)::value, Step>(a.from(row, 0), panel, panel_stride,
                                                           depth, c + row * c_stride, c_stride,
                                                           columns, adds, 0);
      });
    }
  });
}

// The same by multiply-adds, compiled once for all its users.
template <class A>
void multiply_panel(Matrix<A> a, Index rows, const A* panel, Index panel_stride, Index depth, A* c,
                    Index c_stride, Index columns, bool adds);

// For Rows dense rows of a and Columns dense rows of b, c[r][j] = a[r] . b[j], or += it.
template <int Rows, int Columns, class A, class B>
TP_INLINE void dot_tile(const A* a, Index a_stride, const B* b, Index b_stride, Index depth, A* c,
                        Index c_stride, bool adds, Index b_ahead) {
  constexpr int N = kLanes<A>, kGroups = (Rows * Columns + N - 1) / N;
  Vec<A> totals[kGroups * N];
  TP_UNROLL for (int i = 0; i < kGroups * N; ++i) totals[i] = Vec<A>{};
  each_vector<A>(depth, [&](Index k, auto n) TP_LAMBDA {
    Vec<A> rows[Rows];
    TP_UNROLL for (int r = 0; r < Rows; ++r) rows[r] = read<Vec<A>>(a + r * a_stride + k, n);
    TP_UNROLL for (int j = 0; j < Columns; ++j) {
      if (b_ahead) prefetch(b + j * b_stride + k, b_ahead);
      const Vec<A> column = load_as<A>(b + j * b_stride + k, n);
      TP_UNROLL for (int r = 0; r < Rows; ++r) {
        totals[r * Columns + j] = multiply_add(rows[r], column, totals[r * Columns + j]);
      }
    }
  });
  A sums[kGroups * N];
  TP_UNROLL for (int g = 0; g < kGroups; ++g)
      write(sums + g * N, fold_each(totals + g * N, Plus{}));
  using Row = Vec<A, Columns>;
  TP_UNROLL for (int r = 0; r < Rows; ++r) {
    const Row row = read<Row>(sums + r * Columns);
    write(c + r * c_stride, adds ? row + read<Row>(c + r * c_stride) : row);
  }
}

// c = a @ b.T, or += it, for a few dense rows of a. Each row of b is read from memory once, as
// it is stored.
template <class A, class B>
void multiply_by_rows(const A* a, Index a_stride, Index rows, const B* b, Index b_stride,
                      Index columns, Index depth, A* c, Index c_stride, bool adds);

// c = a @ b, or += it, for a few rows of a. The dense rows of b are read from memory once, as they
// are stored.
template <class A, class B>
void multiply_by_columns(Matrix<A> a, Index rows, const B* b, Index b_stride, Index columns,
                         Index depth, A* c, Index c_stride, bool adds);

}  // namespace tp::TP_ISA
