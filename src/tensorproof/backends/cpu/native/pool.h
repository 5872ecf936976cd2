// The one thread pool.
#pragma once

#include "kernel.h"

namespace tp {

constexpr int kMaxThreads = 1024;

// While one lives, this thread rounds to nearest and keeps subnormals, whatever mode another
// library has left it in.
class StandardArithmetic {
 public:
  StandardArithmetic();
  ~StandardArithmetic();

 private:
  const std::uint64_t previous_;
};

struct Stopped {};

// While one lives, work that this thread has begun calls `ask` once in each interval, on this
// thread, and ends with `Stopped` once the answer is true. `ask` may run kernels of its own.
class InterruptPoller {
 public:
  InterruptPoller(bool (*ask)(void*), void* context, std::int64_t interval_nanoseconds);
  ~InterruptPoller();
  bool is_interrupted();

  // While this is set, nothing is asked.
  bool is_masked = false;

 private:
  InterruptPoller* const outer_;
  bool (*const ask_)(void*);
  void* const context_;
  const std::int64_t interval_;
  std::int64_t due_ = 0;
  bool answer_ = false;
};

// Throws `Stopped` if the work that this thread takes part in is to end. It takes a few
// nanoseconds. `run_tasks` does this between tasks, so only a loop that can make one task long
// needs to.
void stop_if_asked();

// While one lives, kernels on this thread count on no other, and so do not cut up their work. It is
// for a task that calls kernels.
class WorkingAlone {
 public:
  WorkingAlone();
  ~WorkingAlone();

 private:
  const bool previous_;
};

int thread_count();
void set_thread_count(int count);

// Calls `task(context, i)` for each i below `count` (less than 2^31), and returns when all have
// finished. The caller works too. If a task throws, so does this.
void run_tasks(Index count, void (*task)(const void*, Index), const void* context);

// How many calls of `run_tasks` on this thread have had more than one task.
std::uint64_t split_jobs();

}  // namespace tp
