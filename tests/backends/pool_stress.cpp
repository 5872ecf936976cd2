// Hammers the pool and the allocator from several callers, for ThreadSanitizer to watch.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <random>
#include <stdexcept>
#include <thread>
#include <vector>

#include "memory.h"
#include "pool.h"

namespace {

void require(bool holds, const char* what) {
  if (holds) return;
  std::fprintf(stderr, "pool_stress: %s\n", what);
  std::abort();
}

struct Job {
  int* visits;  // plain memory, so that a missing ordering is a reported race
  tp::Index failing;
};

void visit(const void* context, tp::Index task) {
  const Job& job = *static_cast<const Job*>(context);
  *tp::scratch(64) = char(task);
  ++job.visits[task];
  if (task % 16 == 3) std::this_thread::yield();
  if (task == job.failing) throw std::runtime_error("planned");
}

struct Interruption {
  int asked = 0, stop_at;
};

// As a signal's handler may, it runs a job of its own.
bool answer(void* context) {
  Interruption& interruption = *static_cast<Interruption*>(context);
  int visits[4] = {};
  const Job job{visits, -1};
  tp::run_tasks(4, visit, &job);
  require(std::count(visits, visits + 4, 1) == 4, "a poller's task did not run once");
  return ++interruption.asked == interruption.stop_at;
}

void visit_slowly(const void* context, tp::Index task) {
  char* const area = tp::scratch(64);
  *area = char(100 + task);
  for (int turn = 0; turn < 3; ++turn) {
    std::this_thread::yield();
    tp::stop_if_asked();
  }
  require(*area == char(100 + task), "a poller used the working area of a task");
  ++static_cast<const Job*>(context)->visits[task];
}

void stop_once(std::mt19937& random) {
  const tp::Index count = random() % 20;
  std::vector<int> visits(count);
  const Job job{visits.data(), -1};
  Interruption interruption{0, int(random() % 30)};
  bool has_stopped = false;
  try {
    const tp::InterruptPoller poller(answer, &interruption, 0);
    tp::run_tasks(count, visit_slowly, &job);
  } catch (const tp::Stopped&) {
    has_stopped = true;
  }
  const bool was_told = interruption.stop_at > 0 && interruption.asked >= interruption.stop_at;
  require(has_stopped == was_told, "a stop was lost, or reached the wrong caller");
  for (const int runs : visits) require(runs == 1 || (has_stopped && runs == 0), "a task was lost");
}

void call_repeatedly(unsigned seed) {
  std::mt19937 random(seed);
  for (int round = 0; round < 20000; ++round) {
    if (round % 97 == 0) tp::set_thread_count(1 + random() % 8);
    // Long enough for the workers to fall asleep.
    if (round % 211 == 0) std::this_thread::sleep_for(std::chrono::milliseconds(1));
    if (round % 10 == 0) stop_once(random);
    const tp::Index count = random() % 40;
    const tp::Block memory(count * sizeof(int));
    const Job job{reinterpret_cast<int*>(memory.data), round % 50 == 0 ? count - 1 : -1};
    for (tp::Index i = 0; i < count; ++i) job.visits[i] = 0;
    bool threw = false;
    try {
      tp::run_tasks(count, visit, &job);
    } catch (const std::runtime_error&) {
      threw = true;
    }
    require(threw == (job.failing >= 0), "an exception was lost, or reached the wrong caller");
    for (tp::Index i = 0; i < count; ++i) require(job.visits[i] == 1, "a task did not run once");
  }
}

}  // namespace

int main() {
  call_repeatedly(0);
  std::vector<std::thread> callers;
  for (unsigned seed = 1; seed <= 3; ++seed) callers.emplace_back(call_repeatedly, seed);
  for (std::thread& caller : callers) caller.join();
  std::puts("pool_stress: every task of 80,000 jobs ran once, and 8,000 more stopped when told");
}
