// A group of ops runs block by block, as stages that hand a block on in the first-level cache.
#pragma once

#include "common.h"

namespace tp::TP_ISA {

// The parameters of one entry of a list, which are named as in "stages.3.op".
class Entry final : public Request {
 public:
  Entry(const Request& whole, const char* list, Index number);

  Index integer(const char* name) const override { return whole_.integer(named(name)); }
  double real(const char* name) const override { return whole_.real(named(name)); }
  DType dtype(const char* name) const override { return whole_.dtype(named(name)); }
  Loop loop(const char* name) const override { return whole_.loop(named(name)); }
  bool has(const char* name) const override { return whole_.has(named(name)); }
  bool is(const char* name, const char* text) const override {
    return whole_.is(named(name), text);
  }
  [[noreturn]] void refuse() const override;

 private:
  const char* named(const char* name) const;

  const Request& whole_;
  mutable char name_[96];
  int prefix_;
};

// It spares reading the line first. `to` is aligned, and `finish_writes` must follow.
TP_INLINE void write_past_caches(char* to, F32 v) {
#if defined(__x86_64__)
  TP_X86(stream_ps)(as<float>(to), v);
#else
  write(to, v);
#endif
}

TP_INLINE void finish_writes() {
#if defined(__x86_64__)
  _mm_sfence();
#endif
}

template <class T>
class Owner {
 public:
  Owner() = default;
  Owner(const Owner&) = delete;
  ~Owner() { delete held_; }
  void take(const T* held) { held_ = held; }
  const T* operator->() const { return held_; }
  const T& operator*() const { return *held_; }
  explicit operator bool() const { return held_ != nullptr; }

 private:
  const T* held_ = nullptr;
};

// Each entry of a request's list, as `T::read` makes it.
template <class T>
class List {
 public:
  List(const Request& request, const char* name) : List(request.integer(name)) {
    for (Index i = 0; i < size; ++i) entries_[i].read(Entry(request, name, i));
  }
  List(const List&) = delete;
  ~List() { delete[] entries_; }
  const T* begin() const { return entries_; }
  const T* end() const { return entries_ + size; }
  const T& operator[](Index i) const { return entries_[i]; }

  const Index size;

 private:
  explicit List(Index count) : size(count), entries_(new T[count]) {}
  T* const entries_;
};

// Elements in one of the block's places. The steps are in bytes.
struct Operand {
  int place, step;
  Index row_step;
  // One element stands for a row. Otherwise a step of 0 means a buffer that each tile uses anew.
  bool repeats;

  void read(const Request& r) {
    place = int(r.integer("place"));
    step = int(r.integer("step"));
    row_step = r.integer("row_step");
    repeats = r.integer("repeats");
  }
};

// Memory that is fetched so many bytes `ahead` of a block.
struct Stream {
  int place;
  Index size, ahead;

  void read(const Request& r) {
    place = int(r.integer("place"));
    size = r.integer("size");
    ahead = r.integer("ahead");
  }
};

// Whole rows, or a piece of one.
struct Part {
  char* const* places;
  Index row, first, rows, width;  // `first` counts elements
  const List<Stream>& streams;
  char* totals;

  TP_INLINE char* start(const Operand& operand, Index row) const {
    return places[operand.place] + row * operand.row_step;
  }

  // Asks for what lies ahead of these elements. Each stage asks for a share, so that memory stays
  // busy while the stages that do not touch it run.
  TP_INLINE void fetch_next(Index begin, Index end) const {
    for (const Stream& stream : streams) {
      constexpr Index kBytes = 256;
      const char* next = places[stream.place];
      const Index last = stream.ahead + end * stream.size;
      for (Index at = stream.ahead + ((begin * stream.size + kBytes - 1) & -kBytes); at < last;
           at += kBytes) {
        TP_UNROLL for (int line = 0; line < kBytes; line += 64) prefetch<false, 3>(next, at + line);
      }
    }
  }
};

class Stage {
 public:
  explicit Stage(const Request& r)
      : is_per_row(r.integer("is_per_row")),
        goes_by_rows(r.integer("goes_by_rows")),
        fetch_begin(r.integer("fetch_begin")),
        fetch_end(r.integer("fetch_end")),
        operands(r, "operands") {}
  virtual ~Stage() = default;
  virtual void run(const Part& part) const = 0;
  // After the last block.
  virtual void finish(char* const* /*places*/, const char* /*totals*/) const {}

 protected:
  // Where every operand's rows follow each other, the block is taken as one run.
  Index runs_in(const Part& part) const { return goes_by_rows ? part.rows : 1; }
  Index run_length(const Part& part) const {
    return is_per_row ? part.rows : goes_by_rows ? part.width : part.rows * part.width;
  }

  const bool is_per_row, goes_by_rows;
  const Index fetch_begin, fetch_end;
  const List<Operand> operands;
};

Stage* register_stage(const Request& request);
Stage* total_stage(const Request& request);

}  // namespace tp::TP_ISA
