// What the matmul kernels know of c = a @ b.
#pragma once

#include "dtype_codes.cuh"
#include "functions.cuh"
#include "thread_groups.cuh"

namespace tp {

struct Matrix {
  DTypeCode dtype;
  int64 down, across;
};

// A block takes one tile of c over one part of the depth. The parts' results lie `part_step`
// apart, for a sum to join.
struct Product {
  int64 rows, columns, depth, part_depth, part_step;
  Matrix a, b, c;
  Divisor row_tiles, column_tiles, parts;
  StridedIndexer<3> batches;
};

// A batch of a product by experts: neighbouring rows of a and c, and their expert's b. They are the
// last of the product's `rows`, which are one tile high, so a group with none starts past them all.
struct Group {
  int64 first_row, a, b, c;
};

template <int Rows, int Columns>
struct ProductTile {
  int64 first_row, first_column, start, end;
  int64 a, b, c;  // where the batch starts

  TP_DEVICE explicit ProductTile(const Product& product, const Group* groups = nullptr) {
    int64 n = blockIdx.x;
    first_row = product.row_tiles.divmod(n) * Rows;
    first_column = product.column_tiles.divmod(n) * Columns;
    const int64 part = product.parts.divmod(n);
    start = part * product.part_depth;
    end = lesser(product.depth, start + product.part_depth);
    if (groups) {
      const Group own = groups[n];
      first_row = own.first_row, a = own.a, b = own.b, c = own.c;
      if (first_row >= product.rows) end = start;
    } else {
      const Offsets<3> at = product.batches.at(n);
      a = at.of[0], b = at.of[1], c = at.of[2];
    }
    c += part * product.part_step;
  }

  // Counted from the tile's corner. A place outside c is passed over.
  template <class S>
  TP_DEVICE void write(void* out, const Product& product, int row, int column, S sum) const {
    const int64 i = first_row + row, j = first_column + column;
    if (i >= product.rows || j >= product.columns) return;
    const int64 at = c + i * product.c.down + j * product.c.across;
    if constexpr (kIsFloat<S>) {
      write_float(out, product.c.dtype, at, sum);
    } else {
      static_cast<S*>(out)[at] = sum;
    }
  }
};

// Four neighbours along the depth from one row of a, with zeros outside it.
template <class F, class Tile>
TP_DEVICE Pack<F, 4> read_a(const void* a, const Product& product, const Tile& tile, int row,
                            int64 k) {
  const int64 i = tile.first_row + row, at = tile.a + i * product.a.down + k * product.a.across;
  const PackMask live = i < product.rows ? live_places<4>(k, tile.end) : 0;
  return with_float(product.a.dtype, [&](auto type) {
    const auto read = load<4>(static_cast<const decltype(type)*>(a) + at, live, product.a.across);
    return make_pack<F, 4>([&](int j) { return convert<F>(read[j]); });
  });
}

constexpr int kDotThreads = 128;

// Brings the tile's rows of a, from `first` on, into shared memory. Each lane has `Runs` runs of
// `Quads` quads, and the lanes' quads lie side by side, so that a warp meets no bank conflict.
template <class F, int Rows, int Runs, int Quads, class Tile>
TP_DEVICE void stage_rows(Pack<F, 4> (&staged)[Rows][Runs][Quads][kWarp], const void* a,
                          const Product& product, const Tile& tile, int64 first) {
  constexpr int kPerRow = Runs * Quads * kWarp;
  __syncthreads();
#pragma unroll 1
  for (int n = threadIdx.x; n < Rows * kPerRow; n += kDotThreads) {
    const int row = n / kPerRow, quad = n % kPerRow, run = quad / Quads;
    staged[row][run / kWarp][quad % Quads][run % kWarp] =
        read_a<F>(a, product, tile, row, first + 4 * quad);
  }
  __syncthreads();
}

// Joins the lanes' sums for a warp's `C` columns, and writes them.
template <class F, int Rows, int C, class Tile>
TP_DEVICE void write_dots(void* out, const Product& product, const Tile& tile,
                          const F (&sums)[Rows][C]) {
  const int lane = threadIdx.x % kWarp, column = threadIdx.x / kWarp * C;
  F own = 0;
#pragma unroll
  for (int n = 0; n < Rows * C; ++n) {
    const F sum = reduce_lanes(sums[n / C][n % C], 1, kWarp, Plus{});
    if (n == lane) own = sum;
  }
  if (lane < Rows * C) tile.write(out, product, lane / C, column + lane % C, own);
}

}  // namespace tp
