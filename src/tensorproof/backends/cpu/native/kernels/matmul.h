// Matrix products. Operands of any dtype and strides are widened a tile at a time, never whole.
//
// An element's terms are grouped by the depth alone, so how the output is divided between threads
// does not change a bit of it.
#pragma once

#include "tiles.h"

namespace tp::TP_ISA {

// Calls `visit` for a dtype that can meet an accumulator of type A.
template <class A, class Visit>
auto with_operand(DType dtype, Visit visit) {
  if constexpr (std::is_integral_v<A>) {
    return with_integer(dtype, visit);
  } else {
    return with_float(dtype, visit);
  }
}

// A matrix whose dtype is known only when the kernel is built.
template <class A>
struct Operand {
  using Pack = void (*)(A*, Index, char*, Index, Index, Index, Index);
  using Unpack = void (*)(char*, Index, Index, const A*, Index, Index, Index);
  const Index down, across, size;
  bool is_accumulator;
  Pack packer;
  Unpack unpacker;

  Operand(const Request& r, const char* dtype, const char* row_step, const char* column_step)
      : down(r.integer(row_step)), across(r.integer(column_step)), size(size_of(r.dtype(dtype))) {
    with_operand<A>(r.dtype(dtype), [&](auto t) {
      using T = decltype(t);
      is_accumulator = sizeof(T) == sizeof(A);
      packer = [](A* to, Index stride, char* data, Index down, Index across, Index rows,
                  Index columns) {
        pack(to, stride, Matrix<T>{as<T>(data), down, across}, rows, columns);
      };
      unpacker = [](char* data, Index down, Index across, const A* from, Index stride, Index rows,
                    Index columns) {
        unpack(Matrix<T>{as<T>(data), down, across}, from, stride, rows, columns);
      };
    });
  }

  char* at(char* data, Index row, Index column) const {
    return data + (row * down + column * across) * size;
  }
  bool is_ready() const { return is_accumulator && across == 1; }
  void pack_into(A* to, Index stride, char* data, Index rows, Index columns) const {
    packer(to, stride, data, down, across, rows, columns);
  }
  void unpack_from(char* data, const A* from, Index stride, Index rows, Index columns) const {
    unpacker(data, down, across, from, stride, rows, columns);
  }
};

// The size, a multiple of `unit`, that cuts `total` into even blocks of about `most` or less.
inline Index even_blocks(Index total, Index most, Index unit) {
  return rounded_up(blocks_of(blocks_of(most, total), total), unit);
}

// data: a, b, c. `batches` indexes all three.
template <class A>
struct Matmul : Kernel {
  const Loop batches;
  const Index rows, columns, depth;
  const Operand<A> a, b, c;

  explicit Matmul(const Request& r)
      : batches(r.loop("batches")),
        rows(r.integer("rows")),
        columns(r.integer("columns")),
        depth(r.integer("depth")),
        a(r, "a_dtype", "a_down", "a_across"),
        b(r, "b_dtype", "b_down", "b_across"),
        c(r, "c_dtype", "c_down", "c_across") {}

  struct Piece {
    char *a, *b, *c;
    Index rows, columns, first_column;
  };

  // Calls `compute(piece, area)` on each block of each output, with `area_size` elements to use.
  template <class Compute>
  void each_piece(char* const* data, Index height, Index width, double cost, Index area_size,
                  Compute compute) const {
    const Index down = blocks_of(height, rows), pieces = down * blocks_of(width, columns);
    parallel_ranges(batches.count * pieces, cost, [&](Index begin, Index end) {
      A* area = as<A>(scratch(area_size * sizeof(A)));
      for (Index i = begin; i < end; ++i) {
        const Cursor<3> batch(batches, i / pieces);
        const Index row = i % down * height, column = i % pieces / down * width;
        compute(Piece{a.at(data[0] + batch[0] * a.size, row, 0),
                      b.at(data[1] + batch[1] * b.size, 0, column),
                      c.at(data[2] + batch[2] * c.size, row, column), smaller(height, rows - row),
                      smaller(width, columns - column), column},
                area);
      }
    });
  }
};

// Each task packs a block of b that stays in its second-level cache, and passes the rows of a over
// it, six at a time from the first. Tasks share nothing, so none waits for another.
//
// A `Packing` says how operands become the words that its tiles multiply, `kTerms` of the depth in
// each.
template <class A>
struct Packed : Matmul<A> {
  using Base = Matmul<A>;
  using Base::a, Base::b, Base::c, Base::rows, Base::columns, Base::depth, Base::batches;
  using typename Base::Piece;
  static constexpr Index kPanel = kTileColumns<A>;
  static constexpr Index kBlockBytes = (kVectorBytes == 64 ? 432 : 256) << 10;
  static constexpr Index kMostWords = (kVectorBytes == 64 ? 3072 : 2048) / sizeof(A);
  // Pieces begin at multiples of this many columns. A part of a panel is nearly as fast as a whole.
  static constexpr Index kColumnUnit = kPanel < 16 ? kPanel : 16;
  static constexpr Index kBandRows = 8 * kTileRows;

  explicit Packed(const Request& r) : Base(r) {}

  template <class Packing>
  static void pack_panels(const Packing& packing, A* block, const Piece& piece, Index first,
                          Index count) {
    const Operand<A>& b = packing.b;
    char* const source = b.at(piece.b, first, 0);
    const Index width = piece.columns;
    const Index words = blocks_of(Packing::kTerms, count);
    // Where rows of b are dense, a few whole ones are read at a time, and not a strip of each.
    const Index together = b.across == 1 ? 8 : count;
    for (Index k = 0; k < count; k += together) {
      // The runs are too short for the hardware to learn where the next begins.
      for (Index later = k + 2 * together; later < smaller(k + 3 * together, count); ++later) {
        for (Index at = 0; at < width * b.size; at += 64) prefetch(b.at(source, later, 0), at);
      }
      for (Index column = 0; column < width; column += kPanel) {
        packing.pack_right(block + column * words + k / Packing::kTerms * kPanel,
                           b.at(source, k, column), smaller(together, count - k),
                           smaller(kPanel, width - column));
      }
    }
  }

  struct Widening {
    static constexpr Index kTerms = 1;
    const Operand<A>&a, &b;

    bool left_is_ready() const { return a.is_ready(); }
    bool has_given_up() const { return false; }
    void pack_left(A* to, Index stride, char* from, Index height, Index count) const {
      a.pack_into(to, stride, from, height, count);
    }
    void pack_right(A* to, char* from, Index count, Index width) const {
      b.pack_into(to, kPanel, from, count, width);
    }
    void pack_block(A* block, const Piece& piece, Index first, Index count) const {
      pack_panels(*this, block, piece, first, count);
    }
    static constexpr auto multiply = multiply_panel<A>;
  };

  template <class Packing>
  void compute(const Packing& packing, const Piece& piece, A* area, Index width,
               Index block_words) const {
    const Index block_depth = block_words * Packing::kTerms, band_stride = block_words + 16;
    A* const block = area;
    A* const band = block + block_words * width;
    A* const totals = band + kBandRows * band_stride;
    // A transposing pack wants whole vectors of rows; any other is best used while it is hot.
    const Index band_rows = a.across == 1 ? kTileRows : kBandRows;
    for (Index k = 0; k < depth; k += block_depth) {
      const Index count = smaller(block_depth, depth - k),
                  words = blocks_of(Packing::kTerms, count);
      packing.pack_block(block, piece, k, count);
      for (Index row = 0; row < piece.rows; row += kTileRows) {
        if (packing.has_given_up()) return;
        // By the band, since the first pass down a wide output waits for a fresh page in each row.
        if (row % kBandRows == 0 && k + row > 0) stop_if_asked();
        const Index height = smaller<Index>(kTileRows, piece.rows - row);
        Matrix<A> left{as<A>(a.at(piece.a, row, k)), a.down, 1};
        if (!packing.left_is_ready()) {
          if (row % band_rows == 0) {
            packing.pack_left(band, band_stride, a.at(piece.a, row, k),
                              smaller(band_rows, piece.rows - row), count);
          }
          left = {band + row % band_rows * band_stride, band_stride, 1};
        }
        Matrix<A> out{as<A>(c.at(piece.c, row, 0)), c.down, 1};
        if (!c.is_ready()) out = {totals + (depth > block_depth ? row * width : 0), width, 1};
        for (Index column = 0; column < piece.columns; column += kPanel) {
          Packing::multiply(left, height, block + column * words, kPanel, words, out.data + column,
                            out.down, smaller(kPanel, piece.columns - column), k > 0);
        }
        if (!c.is_ready() && k + count == depth) {
          c.unpack_from(c.at(piece.c, row, 0), out.data, width, height, piece.columns);
        }
      }
    }
  }

  // Shrinks the pieces until they share out evenly. Narrower ones read a again and shorter ones
  // pack b again, so the longer side is cut. Whole rows also stay with the thread that has them in
  // the ops before and after.
  void balance(Index& height, Index& width) const {
    const auto next_smaller = [](Index size, Index total, Index unit) {
      return smaller(size - unit, rounded_up(blocks_of(blocks_of(size, total) + 1, total), unit));
    };
    for (const Index threads = thread_count();;) {
      const Index pieces = batches.count * blocks_of(height, rows) * blocks_of(width, columns);
      if (pieces % threads == 0 || pieces >= 8 * threads) return;
      const bool can_shorten = height > 4 * kTileRows;
      const bool is_wide = (height < 512 ? 4 * width : width) >= height && columns >= 4 * kPanel;
      if (width > kPanel && (!can_shorten || is_wide)) {
        width = larger(kPanel, next_smaller(width, columns, kColumnUnit));
      } else if (can_shorten) {
        height = next_smaller(height, rows, kTileRows);
      } else {
        return;
      }
    }
  }

  template <class Packing>
  void run_with(const Packing& packing, char* const* data) const {
    const Index words = even_blocks(blocks_of(Packing::kTerms, depth), kMostWords, 16);
    const Index fitting = smaller<Index>(kBlockBytes / sizeof(A) / words, 1024) / kPanel * kPanel;
    Index width = even_blocks(columns, fitting, kPanel);
    Index height = even_blocks(rows, c.is_ready() ? 4096 : 768, kTileRows);
    balance(height, width);
    const Index padded_width = rounded_up(width, kPanel);
    const Index totals =
        c.is_ready() ? 0 : (depth > words * Packing::kTerms ? height : kTileRows) * padded_width;
    const double cost = (smaller(height, rows) / 16.0 + 1) * smaller(width, columns) * depth + 256;
    this->each_piece(
        data, height, width, cost, words * padded_width + kBandRows * (words + 16) + totals,
        [&](const Piece& piece, A* area) { compute(packing, piece, area, padded_width, words); });
  }

  void run(char* const* data) const override { run_with(Widening{a, b}, data); }
};

}  // namespace tp::TP_ISA
