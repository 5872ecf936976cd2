#include "ranking.h"

#include <algorithm>
#include <numeric>
#include <utility>

namespace tp {
namespace {

constexpr auto precedes = [](const Ranked& a, const Ranked& b) {
  return (a.key < b.key) | ((a.key == b.key) & (a.position < b.position));
};

}  // namespace

Ranked keep_first(Ranked* entries, Ranked* temporary, Index count, Index k) {
  stop_if_asked();
  each_entry(count, [&](Index i) { temporary[i] = entries[i]; });
  if (count <= kEntriesAtOnce) {
    std::nth_element(temporary, temporary + k - 1, temporary + count, precedes);
  } else {
    Index compared = 0;
    std::nth_element(temporary, temporary + k - 1, temporary + count,
                     [&](const Ranked& a, const Ranked& b) {
                       if (++compared % kEntriesAtOnce == 0) stop_if_asked();
                       return precedes(a, b);
                     });
  }
  const Ranked last = temporary[k - 1];
  static_cast<void>(
      std::remove_if(entries, entries + count, [&](const Ranked& e) { return precedes(last, e); }));
  return last;
}

// A radix sort, on only the bytes in which the keys differ.
Ranked* sort_by_key(Ranked* entries, Ranked* temporary, Index count) {
  std::uint64_t varying = 0;
  each_entry(count, [&](Index i) { varying |= entries[i].key ^ entries[0].key; });
  for (int shift = 0; shift < 64; shift += 8) {
    if ((varying >> shift & 0xff) == 0) continue;
    Index starts[257] = {};
    each_entry(count, [&](Index i) { ++starts[(entries[i].key >> shift & 0xff) + 1]; });
    std::partial_sum(starts, starts + 257, starts);
    each_entry(count,
               [&](Index i) { temporary[starts[entries[i].key >> shift & 0xff]++] = entries[i]; });
    std::swap(entries, temporary);
  }
  return entries;
}

}  // namespace tp
