// Dense rows, each cut into parts, with a thread group for each part. A thread group takes its part
// a tile at a time, and holds the tile in registers.
#pragma once

#include "thread_groups.cuh"

namespace tp {

constexpr int kMaxGroupSize = 512;
constexpr int kPacksPerTile = 4;

struct Rows {
  int64 count, length, group_size, tiles_per_part;
  Divisor parts;
  StridedIndexer<1> starts;
};

template <class T>
struct RowTile {
  static constexpr int V = kPack<T>;
  const T* start;
  int64 row, part, length, own_first, first;
  int group_size, tiles, member;
  // A thread group past the last row still meets every barrier, on a row of no elements.
  bool exists;
  Pack<T> packs[kPacksPerTile];
  PackMask live[kPacksPerTile];

  TP_DEVICE RowTile(const T* x, const Rows& rows, int64 thread = thread_number())
      : group_size(int(rows.group_size)), tiles(int(rows.tiles_per_part)) {
    member = int(thread) & (group_size - 1);
    row = thread >> __popc(group_size - 1);
    part = rows.parts.divmod(row);
    exists = row < rows.count;
    length = exists ? rows.length : 0;
    start = exists ? x + rows.starts.at(row).of[0] : x;
    // The packs follow memory's alignment rather than the row's, where the tiles have room.
    const int64 per_part = int64(tiles) * tile_length(), lead = uint64(start) / sizeof(T) % V;
    const bool has_room = lead + length <= per_part * rows.parts.value;
    own_first = part * per_part + member * V - (has_room ? lead : 0);
  }

  TP_DEVICE int tile_length() const { return group_size * kPacksPerTile * V; }
  TP_DEVICE int64 column(int p) const { return first + p * group_size * V; }
  TP_DEVICE bool leads() const { return exists && member == 0; }

  TP_DEVICE void read(int tile, T padding = T{}) {
    first = own_first + int64(tile) * tile_length();
#pragma unroll
    for (int p = 0; p < kPacksPerTile; ++p) {
      live[p] = live_places<V>(column(p), length);
      packs[p] = load<V>(start + column(p), live[p], 1, padding);
    }
  }

  // Calls `visit(p, j)` on every place of the tile, live or not.
  template <class Visit>
  TP_DEVICE void each(Visit visit) const {
#pragma unroll
    for (int p = 0; p < kPacksPerTile; ++p) {
#pragma unroll
      for (int j = 0; j < V; ++j) visit(p, j);
    }
  }

  // Stores `make(j)` at the places of pack `p` in a dense output.
  template <class Make>
  TP_DEVICE void write(T* out, int p, Make make) const {
    store(out + row * length + column(p), make_pack<T, V>(make), live[p]);
  }
};

}  // namespace tp
