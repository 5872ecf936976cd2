// The running sum of dense [outer, length, width] elements, kept in 64 bits. A long axis is cut
// into parts, and takes three passes: with no `out`, a kernel writes each part's total to
// `totals`; those are scanned; and then each part starts from the total before its own.
#include "thread_groups.cuh"

namespace tp {

template <class T>
using RunningTotal = If<kIsFloat<T>, double, uint64>;
template <class T>
using Scanned = If<kIsFloat<T>, T, uint64>;

// -0, the one value that leaves a leading -0 as it is.
template <class S>
constexpr S kNothing = S(-0.0);

// The sum over the members before this one. The whole thread group's is left in `value`.
template <class S>
TP_DEVICE S scan_group(S& value, int size) {
  __shared__ S of_warp[kThreads / kWarp];
  S before = kNothing<S>;
  for (int distance = 1; distance < lesser(size, kWarp); distance *= 2) {
    const S other = __shfl_xor_sync(kWholeWarp, value, distance);
    if (threadIdx.x & distance) before += other;
    value += other;
  }
  if (size <= kWarp) return before;
  const int warp = threadIdx.x / kWarp, warps = size / kWarp, first = warp & -warps;
  __syncthreads();  // the tile before may still be reading
  if (threadIdx.x % kWarp == 0) of_warp[warp] = value;
  __syncthreads();
  value = kNothing<S>;
  for (int other = first; other < first + warps; ++other) {
    if (other == warp) before += value;
    value += of_warp[other];
  }
  return before;
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    scan_rows(Scanned<T>* out, RunningTotal<T>* totals, const T* x, int64 rows, int64 length,
              int64 part_length, int64 group_size, Divisor parts) {
  using Total = RunningTotal<T>;
  constexpr int V = kPack<T>;
  const int64 job = thread_number() >> __popc(int(group_size) - 1),
              member = thread_number() & (group_size - 1);
  int64 row = job;
  const int64 part = parts.divmod(row), start = part * part_length;
  const int64 end = row < rows ? lesser(length, start + part_length) : 0;
  Total carry = out && part > 0 && row < rows ? totals[job - 1] : kNothing<Total>;
  for (int64 done = 0; done < part_length; done += group_size * V) {
    const int64 column = start + done + member * V;
    const PackMask live = live_places<V>(column, end);
    const auto terms = load<V>(x + row * length + column, live);
    Total sums[V], own = kNothing<Total>;
#pragma unroll
    for (int j = 0; j < V; ++j) sums[j] = own += convert<Total>(terms[j]);
    const Total before = carry + scan_group(own, int(group_size));
    carry += own;
    if (!out) continue;
    const auto finish = [&](int j) { return convert<Scanned<T>>(before + sums[j]); };
    store(out + row * length + column, make_pack<Scanned<T>, V>(finish), live);
  }
  if (!out && member == 0 && row < rows) totals[job] = carry;
}

// A thread takes one part of one column.
template <class T>
__global__ void __launch_bounds__(kThreads)
    scan_columns(Scanned<T>* __restrict__ out, RunningTotal<T>* totals, const T* __restrict__ x,
                 int64 outer, int64 length, int64 part_length, Divisor width, Divisor parts) {
  using Total = RunningTotal<T>;
  const int64 job = thread_number();
  int64 group = job;
  const int64 column = width.divmod(group), part = parts.divmod(group), start = part * part_length;
  if (group >= outer) return;
  Total total = out && part > 0 ? totals[job - width.value] : kNothing<Total>;
  int64 at = (group * length + start) * width.value + column;
#pragma unroll 4
  for (int64 left = lesser(part_length, length - start); left > 0; --left, at += width.value) {
    total += convert<Total>(x[at]);
    if (out) out[at] = convert<Scanned<T>>(total);
  }
  if (!out) totals[job] = total;
}

}  // namespace tp
