// Matrix products. Operands of any dtype and strides are widened a tile at a time, never whole.
//
// An element's terms are grouped by the depth alone, so how the output is divided between threads
// does not change a bit of it.
#pragma once

#include "strips.h"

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
  // Nothing is fetched of a block that is dense in neither direction.
  Lookahead lookahead(char* data, Index rows, Index columns, Index turns) const {
    if (across == 1) return {data, rows, down * size, columns * size, turns};
    if (down == 1) return {data, columns, across * size, rows * size, turns};
    return {};
  }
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

  // The outputs, cut into pieces of one size.
  struct Grid {
    const Matmul& m;
    char* const* data;
    const Index height, width, down = blocks_of(height, m.rows),
                               in_batch = down * blocks_of(width, m.columns),
                               count = m.batches.count * in_batch;

    Piece operator[](Index i) const {
      const Cursor<3> batch(m.batches, i / in_batch);
      const Index row = i % down * height, column = i % in_batch / down * width;
      return {m.a.at(data[0] + batch[0] * m.a.size, row, 0),
              m.b.at(data[1] + batch[1] * m.b.size, 0, column),
              m.c.at(data[2] + batch[2] * m.c.size, row, column),
              smaller(height, m.rows - row),
              smaller(width, m.columns - column),
              column};
    }
  };

  // Calls `compute(piece, area)` on each block of each output, with `area_size` elements to use.
  template <class Compute>
  void each_piece(char* const* data, Index height, Index width, double cost, Index area_size,
                  Compute compute) const {
    const Grid grid{*this, data, height, width};
    parallel_ranges(grid.count, cost, [&](Index begin, Index end) {
      A* area = as<A>(scratch(area_size * sizeof(A)));
      for (Index i = begin; i < end; ++i) compute(grid[i], area);
    });
  }
};

// Each task packs a block of b that stays in its second-level cache, and passes the rows of a over
// it, six at a time from the first. Tasks share nothing, so none waits for another. While the tiles
// work they fetch the next rows of a and c, and the next block of b.
//
// A `Packing` says how operands become the words that its tiles multiply, `kTerms` of the depth in
// each.
template <class A>
struct Packed : Matmul<A> {
  using Base = Matmul<A>;
  using Base::a, Base::b, Base::c, Base::rows, Base::columns, Base::depth, Base::batches;
  using typename Base::Piece, typename Base::Grid;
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
    bool rounds_results() const { return false; }
    void inspect_left(char*, Index, Index) const {}
    void pack_left(A* to, Index stride, char* from, Index height, Index count) const {
      a.pack_into(to, stride, from, height, count);
    }
    void pack_right(A* to, char* from, Index count, Index width) const {
      b.pack_into(to, kPanel, from, count, width);
    }
    void pack_block(A* block, const Piece& piece, Index first, Index count) const {
      pack_panels(*this, block, piece, first, count);
    }
    static constexpr auto multiply = multiply_strip<A>;
  };

  // `next` is the piece that this thread is likely to take after this one. It may have no rows.
  template <class Packing>
  void compute(const Packing& packing, const Piece& piece, const Piece& next, A* area, Index width,
               Index block_words) const {
    const Index block_depth = block_words * Packing::kTerms, band_stride = block_words + 16;
    A* const block = area;
    A* const band = block + block_words * width;
    A* const totals = band + kBandRows * band_stride;
    // A transposing pack wants whole vectors of rows; any other is best used while it is hot.
    const Index band_rows = a.across == 1 ? kTileRows : kBandRows;
    Strip<A> strip;
    strip.block = block, strip.columns = piece.columns, strip.rounded_stride = c.down;
    strip.a_stride = packing.left_is_ready() ? a.down / Packing::kTerms : band_stride;
    strip.c_stride = c.is_ready() ? c.down : width;
    for (Index k = 0; k < depth; k += block_depth) {
      const Index count = smaller(block_depth, depth - k);
      const bool is_last = k + count == depth;
      const Piece& later = is_last ? next : piece;
      const Index later_k = is_last ? 0 : k + count,
                  later_count = later.rows ? smaller(block_depth, depth - later_k) : 0;
      packing.pack_block(block, piece, k, count);
      strip.words = blocks_of(Packing::kTerms, count), strip.adds = k > 0;
      const Index turns = blocks_of(kPanel, piece.columns) * blocks_of(kTurnWords, strip.words);
      strip.next_b = b.lookahead(b.at(later.b, later_k, 0), later_count, later.columns,
                                 turns * blocks_of(kTileRows, piece.rows));
      for (Index first = 0; first < piece.rows; first += band_rows) {
        if (packing.has_given_up()) return;
        // By the band, since the first pass down a wide output waits for a fresh page in each row.
        if (first % kBandRows == 0 && k + first > 0) stop_if_asked();
        const Index end = smaller(first + band_rows, piece.rows);
        char* const left = a.at(piece.a, first, k);
        if (!packing.left_is_ready()) {
          packing.pack_left(band, band_stride, left, end - first, count);
        } else if (piece.first_column == 0) {
          packing.inspect_left(left, end - first, count);
        }
        const Index band_turns = turns * blocks_of(kTileRows, end - first);
        strip.next_a = end < piece.rows
                           ? a.lookahead(a.at(piece.a, end, k),
                                         smaller(band_rows, piece.rows - end), count, band_turns)
                           : a.lookahead(a.at(later.a, 0, later_k), smaller(band_rows, later.rows),
                                         later_count, band_turns);
        for (Index row = first; row < end; row += kTileRows) {
          char* const out = c.at(piece.c, row, 0);
          strip.rows = smaller<Index>(kTileRows, end - row);
          strip.a = packing.left_is_ready() ? as<A>(left) : band + (row - first) * band_stride;
          strip.c = c.is_ready() ? as<A>(out) : totals + (depth > block_depth ? row * width : 0);
          strip.rounded = is_last && packing.rounds_results() ? as<BFloat16>(out) : nullptr;
          const Index below = smaller<Index>(kTileRows, piece.rows - row - strip.rows);
          strip.next_c = is_last || c.is_ready()
                             ? c.lookahead(c.at(out, strip.rows, 0), below, piece.columns, turns)
                             : Lookahead{};
          Packing::multiply(strip);
          if (is_last && !c.is_ready() && !strip.rounded)
            c.unpack_from(out, strip.c, width, strip.rows, piece.columns);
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
      // A shallow b costs little to pack again, and the time goes to writing c.
      const bool is_wide = (height < 512 ? 4 * width : width) >= height && columns >= 4 * kPanel &&
                           8 * depth > height;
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
    // A shallow block is a wide one, so that an a that has to be transposed is so less often.
    const Index most_words = a.across == 1 ? kMostWords : kMostWords / 3;
    const Index words = even_blocks(blocks_of(Packing::kTerms, depth), most_words, 16);
    const Index fitting = smaller<Index>(kBlockBytes / sizeof(A) / words, 1024) / kPanel * kPanel;
    Index width = even_blocks(columns, fitting, kPanel);
    Index height = even_blocks(rows, c.is_ready() ? 4096 : 768, kTileRows);
    balance(height, width);
    const Index padded_width = rounded_up(width, kPanel);
    const Index totals =
        c.is_ready() ? 0 : (depth > words * Packing::kTerms ? height : kTileRows) * padded_width;
    const double cost = (smaller(height, rows) / 16.0 + 1) * smaller(width, columns) * depth + 256;
    const Index area_size = words * padded_width + kBandRows * (words + 16) + totals;
    const Grid grid{*this, data, height, width};
    parallel_ranges(grid.count, cost, [&](Index begin, Index end) {
      A* const area = as<A>(scratch(area_size * sizeof(A)));
      Piece piece = grid[begin];
      for (Index i = begin + 1; i <= end; ++i) {
        const Piece next = i < grid.count ? grid[i] : Piece{piece.a, piece.b, piece.c, 0, 0, 0};
        compute(packing, piece, next, area, padded_width, words);
        piece = next;
      }
    });
  }

  void run(char* const* data) const override { run_with(Widening{a, b}, data); }
};

}  // namespace tp::TP_ISA
