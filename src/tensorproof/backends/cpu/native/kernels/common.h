// What every kernel uses: strided loops, and splitting work between threads.
#pragma once

#include "../kernel.h"
#include "../memory.h"
#include "../pool.h"
#include "../simd/elements.h"

namespace tp::TP_ISA {

TP_INLINE Index blocks_of(Index size, Index count) { return (count + size - 1) / size; }
TP_INLINE Index rounded_up(Index count, Index size) { return blocks_of(size, count) * size; }

template <class T>
TP_INLINE T* as(char* data) {
  return reinterpret_cast<T*>(data);
}

// A position in a loop nest, with each operand's offset there. It holds only scalars, which stay in
// registers, and finds its place anew whenever the innermost loop ends.
template <int Operands>
class Cursor {
 public:
  TP_INLINE Cursor(const Loop& loop, Index position, int first_operand = 0)
      : loop_(loop), first_(first_operand), run_end_(position) {
    seek();
  }

  TP_INLINE Index operator[](int operand) const { return offset_[operand]; }

  TP_INLINE void advance() {
    TP_UNROLL for (int i = 0; i < Operands; ++i) offset_[i] += step_[i];
    if (--left_in_run_ == 0) seek();
  }

 private:
  TP_INLINE void seek() {
    TP_UNROLL for (int i = 0; i < Operands; ++i) offset_[i] = step_[i] = 0;
    Index position = run_end_;
    TP_ROLLED for (int axis = loop_.rank - 1; axis >= 0; --axis) {
      const Index length = loop_.length[axis],
                  index = position < length ? position : position % length;
      position = position < length ? 0 : position / length;
      TP_UNROLL for (int i = 0; i < Operands; ++i) offset_[i] +=
          index * loop_.stride[axis][first_ + i];
      if (axis == loop_.rank - 1) {
        TP_UNROLL for (int i = 0; i < Operands; ++i) step_[i] = loop_.stride[axis][first_ + i];
        left_in_run_ = length - index;
      }
    }
    run_end_ += left_in_run_;
  }

  const Loop& loop_;
  const int first_;
  Index run_end_, left_in_run_ = 0;
  Index offset_[Operands], step_[Operands];
};

// Costs are in elements read or written once. A task of this cost takes about two microseconds,
// which is what it takes to hand it to another thread.
constexpr double kTaskCost = 24576;
constexpr int kTasksPerThread = 16;
// Some milliseconds. Ctrl-C is noticed between tasks.
constexpr double kLongestTask = 1 << 26;
constexpr double kMostTasks = 1 << 30;

// Calls `body(begin, end)` on ranges that cover `count` items of the given cost each. Where the
// ranges end depends on the number of threads, so no result may.
template <class Body>
void parallel_ranges(Index count, double cost, Body body) {
  const double worth = smaller(double(count), double(count) * cost / kTaskCost);
  // One copy of the body serves both ways, which halves the time to compile it.
  const auto range = [&](Index begin, Index end) TP_NOINLINE { body(begin, end); };
  if (worth < 2) return range(0, count);
  const Index threads = thread_count();
  // Beyond one for each thread, more tasks only even out the finish, so they are made larger.
  Index tasks = Index(smaller(worth / 4, double(threads * kTasksPerThread))) / threads * threads;
  if (count <= threads * kTasksPerThread && worth == double(count)) tasks = count;
  tasks = larger(tasks, smaller(larger<Index>(threads, 2), Index(worth)));
  tasks = larger(tasks, Index(smaller(smaller(worth, kMostTasks), count * cost / kLongestTask)));
  const auto task = [&](Index i) {
    const auto start = [&](Index t) { return count / tasks * t + count % tasks * t / tasks; };
    range(start(i), start(i + 1));
  };
  run_tasks(tasks, [](const void* f, Index i) { (*static_cast<decltype(task)*>(f))(i); }, &task);
}

// Calls `body(cursor, row, column, count)` on pieces of rows that cover `rows` by `row_length`
// elements, so that one long row is shared out as well as many short ones.
template <int Operands, class Body>
void parallel_pieces(const Loop& rows, Index row_length, double cost, Body body) {
  constexpr Index kGrain = 64;
  const Index total = rows.count * row_length;
  parallel_ranges(blocks_of(kGrain, total), kGrain * cost, [&](Index begin, Index end) {
    // Copies of its own, which no store through a pointer can be suspected of changing.
    const Body piece = body;
    const Index width = row_length;
    Index left = smaller(end * kGrain, total) - begin * kGrain;
    Index row = begin * kGrain / width, column = begin * kGrain % width;
    for (Cursor<Operands> cursor(rows, row); left > 0; cursor.advance(), ++row, column = 0) {
      const Index count = smaller(left, width - column);
      piece(cursor, row, column, count);
      left -= count;
    }
  });
}

// Calls `body(cursor, row)` on each row.
template <int Operands, class Body>
void parallel_rows(const Loop& rows, double cost, Body body) {
  parallel_ranges(rows.count, cost, [&](Index begin, Index end) {
    Cursor<Operands> cursor(rows, begin);
    for (Index row = begin; row < end; ++row, cursor.advance()) body(cursor, row);
  });
}

template <class T>
TP_INLINE void copy_run(T* __restrict to, const T* __restrict from, Index step, Index count) {
  using V = Vec<T>;
  const auto fill = [&](auto source) TP_LAMBDA {
    if (count < kLanes<T>) return write(to, source(0, int(count)), int(count));
    // The last vector overlaps the one before, which is cheaper than a mask.
    const Index last = count - kLanes<T>;
    for (Index at = 0; at < last; at += kLanes<T>) {
      if constexpr (kVectorBytes >= 32) fetch_ahead(to + at);
      write(to + at, source(at, Full{}));
    }
    if constexpr (kVectorBytes >= 32) fetch_ahead(to + last);
    write(to + last, source(last, Full{}));
  };
  if (step == 1) {
    fill([&](Index at, auto n) TP_LAMBDA { return read<V>(from + at, n); });
  } else if (step == 0) {
    fill([same = splat(*from)](Index, auto) TP_LAMBDA { return same; });
  } else {
    for (Index i = 0; i < count; ++i) to[i] = from[i * step];
  }
}

// Builders for a kernel that is a template over its element type.
template <template <class> class K>
Kernel* for_floats(const Request& request) {
  return with_float(request.dtype("dtype"),
                    [&](auto t) -> Kernel* { return new K<decltype(t)>(request); });
}
template <template <class> class K>
Kernel* for_numbers(const Request& request) {
  return with_number(request.dtype("dtype"),
                     [&](auto t) -> Kernel* { return new K<decltype(t)>(request); });
}
template <template <class> class K>
Kernel* for_sizes(const Request& request) {
  return with_size(size_of(request.dtype("dtype")),
                   [&](auto t) -> Kernel* { return new K<decltype(t)>(request); });
}
template <class K>
Kernel* plain(const Request& request) {
  return new K(request);
}

}  // namespace tp::TP_ISA
