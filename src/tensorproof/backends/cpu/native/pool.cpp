#include "pool.h"

#include <pthread.h>
#include <signal.h>
#include <time.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <thread>
#include <utility>

#include "memory.h"

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace tp {
namespace {

// Long enough to bridge the Python between two ops, short enough to leave a neighbour its core.
constexpr auto kSpinTime = std::chrono::microseconds(200);
constexpr int kSpinsBetweenYields = 256;

std::atomic<int> wanted_threads{1};
thread_local std::uint64_t jobs_split_here = 0;
thread_local bool is_alone = false;
thread_local InterruptPoller* poller = nullptr;
// In a worker, its pool's flag.
thread_local const std::atomic<bool>* job_is_stopping = nullptr;

bool is_asked_to_stop() {
  if (poller != nullptr) return poller->is_interrupted();
  return job_is_stopping != nullptr && job_is_stopping->load(std::memory_order_relaxed);
}

// Right to a few milliseconds, and several times as quick to read as the exact clock.
std::int64_t coarse_nanoseconds() {
  timespec now;
#if defined(CLOCK_MONOTONIC_COARSE)
  clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
#else
  clock_gettime(CLOCK_MONOTONIC, &now);
#endif
  return now.tv_sec * std::int64_t(1000000000) + now.tv_nsec;
}

#if defined(__x86_64__)
// Flush to zero, the rounding direction, and subnormals read as zero.
constexpr std::uint64_t kUnusualModes = 0xe040;
std::uint64_t float_mode() { return _mm_getcsr(); }
void set_float_mode(std::uint64_t mode) { _mm_setcsr(unsigned(mode)); }
#elif defined(__aarch64__)
// Another half format, default NaN, flush to zero, and the rounding direction.
constexpr std::uint64_t kUnusualModes = 0x07c00000;
std::uint64_t float_mode() {
  std::uint64_t mode;
  asm volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
void set_float_mode(std::uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
#else
constexpr std::uint64_t kUnusualModes = 0;
std::uint64_t float_mode() { return 0; }
void set_float_mode(std::uint64_t) {}
#endif

void relax() {
#if defined(__x86_64__)
  _mm_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

template <class Condition>
bool spin_briefly_until(Condition met) {
  for (int spin = 0; spin < kSpinsBetweenYields; ++spin) {
    if (met()) return true;
    relax();
  }
  // With more threads than cores, the one that we wait for may need this core.
  std::this_thread::yield();
  return false;
}

// A run of tasks, as two halves of one word. Its owner takes from the front and others from the
// back, so a thread meets the same data in op after op while nobody is slow, and keeps it cached.
class alignas(128) Share {
 public:
  void reset(Index begin, Index end) {
    word_.store(std::uint64_t(begin) << 32 | std::uint64_t(end), std::memory_order_release);
  }

  // A claimed task keeps its job alive, so a late worker needs no other proof that it is current.
  bool claim(bool from_front, Index& task) {
    std::uint64_t seen = word_.load(std::memory_order_relaxed);
    while (true) {
      const Index begin = Index(seen >> 32), end = Index(seen & 0xffffffff);
      if (begin >= end) return false;
      const std::uint64_t rest = from_front ? seen + (std::uint64_t(1) << 32) : seen - 1;
      if (word_.compare_exchange_weak(seen, rest, std::memory_order_acquire,
                                      std::memory_order_relaxed)) {
        task = from_front ? begin : end - 1;
        return true;
      }
    }
  }

 private:
  std::atomic<std::uint64_t> word_{0};
};

class Pool {
 public:
  // False, with nothing done, while another job has the pool: another thread's, or the one whose
  // poller makes this call.
  bool try_run(int threads, Index count, void (*task)(const void*, Index), const void* context) {
    if (is_taken_.exchange(true, std::memory_order_acquire)) return false;
    spawn_workers(threads - 1);
    is_stopping_.store(false, std::memory_order_relaxed);
    task_ = task;
    context_ = context;
    unfinished_.store(count, std::memory_order_relaxed);
    participants_.store(threads, std::memory_order_relaxed);
    for (int i = 0; i < threads; ++i)
      shares_[i].reset(count * i / threads, count * (i + 1) / threads);
    job_number_.fetch_add(1);
    if (sleepers_.load() > 0) {
      std::lock_guard<std::mutex> lock(sleep_);
      wake_.notify_all();
    }
    work(0);
    while (!spin_briefly_until([&] { return unfinished_.load(std::memory_order_acquire) == 0; })) {
      if (is_asked_to_stop()) stop();
    }
    const std::exception_ptr failure = std::exchange(failure_, nullptr);
    const bool has_stopped = is_stopping_.load(std::memory_order_relaxed);
    is_taken_.store(false, std::memory_order_release);
    if (has_stopped) throw Stopped{};
    if (failure) std::rethrow_exception(failure);
    return true;
  }

 private:
  void stop() { is_stopping_.store(true, std::memory_order_relaxed); }

  void spawn_workers(int wanted) {
    if (workers_ >= wanted) return;
    // Workers inherit this mask, which leaves Ctrl-C to the interpreter's threads.
    sigset_t all, previous;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    try {
      for (; workers_ < wanted; ++workers_) std::thread(&Pool::serve, this, workers_ + 1).detach();
    } catch (const std::exception&) {
      // The threads that we do have take the others' shares.
    }
    pthread_sigmask(SIG_SETMASK, &previous, nullptr);
  }

  void serve(int self) {
    const StandardArithmetic arithmetic;
    job_is_stopping = &is_stopping_;
    for (std::uint64_t seen = 0;;) {
      const auto has_new_job = [&] { return job_number_.load() != seen; };
      const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
      while (!spin_briefly_until(has_new_job) && std::chrono::steady_clock::now() < deadline) {
      }
      if (!has_new_job() || self >= thread_count()) {
        std::unique_lock<std::mutex> lock(sleep_);
        sleepers_.fetch_add(1);
        wake_.wait(lock, [&] { return has_new_job() && self < thread_count(); });
        sleepers_.fetch_sub(1);
      }
      seen = job_number_.load();
      work(self);
    }
  }

  void work(int self) {
    const int participants = participants_.load(std::memory_order_relaxed);
    if (self >= participants) return;
    for (int turn = 0; turn < participants; ++turn) {
      Index done = 0;
      for (Index task; shares_[(self + turn) % participants].claim(turn == 0, task); ++done) {
        try {
          is_asked_to_stop() ? stop() : task_(context_, task);
        } catch (const Stopped&) {
          stop();
        } catch (...) {
          std::lock_guard<std::mutex> lock(sleep_);
          failure_ = std::current_exception();
        }
      }
      if (done > 0) unfinished_.fetch_sub(done, std::memory_order_release);
    }
  }

  Share shares_[kMaxThreads];
  alignas(128) std::atomic<std::uint64_t> job_number_{0};
  std::atomic<int> participants_{0};
  std::atomic<bool> is_stopping_{false};
  void (*task_)(const void*, Index) = nullptr;
  const void* context_ = nullptr;
  alignas(128) std::atomic<Index> unfinished_{0};
  alignas(128) std::atomic<int> sleepers_{0};
  int workers_ = 0;
  std::exception_ptr failure_;
  std::atomic<bool> is_taken_{false};
  std::mutex sleep_;
  std::condition_variable wake_;
};

// Never destroyed: workers outlive static destructors. A forked child has none of the threads and
// perhaps a held lock, so it abandons the pool for a new one.
Pool* pool = [] {
  pthread_atfork(nullptr, nullptr, [] { pool = new Pool; });
  return new Pool;
}();

}  // namespace

StandardArithmetic::StandardArithmetic() : previous_(float_mode()) {
  if (previous_ & kUnusualModes) set_float_mode(previous_ & ~kUnusualModes);
}

StandardArithmetic::~StandardArithmetic() {
  if (previous_ & kUnusualModes) set_float_mode(previous_);
}

InterruptPoller::InterruptPoller(bool (*ask)(void*), void* context,
                                 std::int64_t interval_nanoseconds)
    : outer_(std::exchange(poller, this)),
      ask_(ask),
      context_(context),
      interval_(interval_nanoseconds) {}

InterruptPoller::~InterruptPoller() { poller = outer_; }

bool InterruptPoller::is_interrupted() {
  if (is_masked || answer_) return answer_;
  const std::int64_t now = coarse_nanoseconds();
  if (due_ == 0) due_ = now + interval_;
  if (now < due_) return false;
  const OtherScratch for_its_kernels;
  is_masked = true;
  answer_ = ask_(context_);
  is_masked = false;
  due_ = 0;
  return answer_;
}

void stop_if_asked() {
  if (is_asked_to_stop()) throw Stopped{};
}

WorkingAlone::WorkingAlone() : previous_(std::exchange(is_alone, true)) {}

WorkingAlone::~WorkingAlone() { is_alone = previous_; }

int thread_count() { return is_alone ? 1 : wanted_threads.load(std::memory_order_relaxed); }

void set_thread_count(int count) { wanted_threads.store(std::clamp(count, 1, kMaxThreads)); }

std::uint64_t split_jobs() { return jobs_split_here; }

void run_tasks(Index count, void (*task)(const void*, Index), const void* context) {
  jobs_split_here += count > 1;
  const int threads = int(std::min<Index>(thread_count(), count));
  if (threads > 1 && pool->try_run(threads, count, task, context)) return;
  for (Index i = 0; i < count; ++i) {
    stop_if_asked();
    task(context, i);
  }
}

}  // namespace tp
