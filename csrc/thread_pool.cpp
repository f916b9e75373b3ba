#include "thread_pool.h"

#include <algorithm>
#include <chrono>
#include <climits>
#include <utility>

#include "check.h"
#include "memory.h"

#ifdef __linux__
#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace selfright {
namespace {

// Long enough to bridge the gap between two operations. Any longer, and a thread would keep its
// core from the preempted thread that it is waiting for.
constexpr std::chrono::microseconds kSpin{100};

// They must stay in a core's second-level cache until they are read.
constexpr size_t kMostUpcomingBytes = size_t{256} << 10;

// Long enough that the wait for a wave's last task costs little.
constexpr std::chrono::duration<double> kWave{0.01};
constexpr size_t kFirstWaveTasks = 8;  // for each thread

thread_local Pauses* current_pauses = nullptr;

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  __asm__ volatile("yield");
#endif
}

}  // namespace

Pauses::Pauses(std::function<void()> pause) : pause_(std::move(pause)) { current_pauses = this; }

Pauses::~Pauses() { current_pauses = nullptr; }

// About as many lines as memory delivers during one pause.
void ThreadPool::Upcoming::fetch_some() {
  const uintptr_t first = start.load(std::memory_order_relaxed);
  if (first != begun) begun = at = first;
  if (at >= end.load(std::memory_order_relaxed)) return;
  for (int line = 0; line < 8; ++line, at += kCacheLine) {
    __builtin_prefetch(reinterpret_cast<const void*>(at), 0, 2);
  }
}

void ThreadPool::expect(int thread, const void* start, size_t bytes) {
  Upcoming& upcoming = upcoming_[thread];
  upcoming.start.store(uintptr_t(start), std::memory_order_relaxed);
  upcoming.end.store(uintptr_t(start) + std::min(bytes, kMostUpcomingBytes),
                     std::memory_order_relaxed);
}

void ThreadPool::Signal::wait_while(uint32_t old, Upcoming& upcoming) {
  const auto deadline = std::chrono::steady_clock::now() + kSpin;
  do {
    for (int i = 0; i < 32; ++i) {
      if (value.load(std::memory_order_acquire) != old) return;
      upcoming.fetch_some();
      relax();
    }
  } while (std::chrono::steady_clock::now() < deadline);
  ++sleepers;
  while (value.load() == old) {
#ifdef __linux__
    // Not std::atomic::wait, which yields first and has lost wake-ups in older libstdc++.
    syscall(SYS_futex, &value, FUTEX_WAIT_PRIVATE, old, nullptr, nullptr, 0);
#else
    value.wait(old);
#endif
  }
  --sleepers;
}

void ThreadPool::Signal::wake() {
  if (sleepers.load() == 0) return;
#ifdef __linux__
  syscall(SYS_futex, &value, FUTEX_WAKE_PRIVATE, INT_MAX, nullptr, nullptr, 0);
#else
  value.notify_all();
#endif
}

ThreadPool::ThreadPool(int threads, Progress progress) : threads_(threads), progress_(progress) {
  check(threads >= 1 && threads <= 4096, "threads must be from 1 to 4096, not ", threads);
  shares_ = std::make_unique<Share[]>(threads);
  upcoming_ = std::make_unique<Upcoming[]>(threads);
  try {
    for (int thread = 1; thread < threads; ++thread) {
      helpers_.emplace_back([this, thread] { serve(thread); });
    }
  } catch (...) {
    stop();
    throw;
  }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
  stopping_ = true;
  ++generation_.value;
  generation_.wake();
  for (std::thread& helper : helpers_) helper.join();
}

void ThreadPool::dispatch(size_t count, const void* task, Call call) {
  check(count <= INT_MAX, "too many tasks: ", count);
  if (surveyor) {
    return surveyor(count, [&] {
      for (size_t i = 0; i < count; ++i) call(task, i);
    });
  }
  Pauses* const pauses = current_pauses;
  if (!pauses) return run_wave(0, count, task, call);
  using Clock = std::chrono::steady_clock;
  for (size_t done = 0, wave = kFirstWaveTasks * threads_; done < count;) {
    if (Clock::now() - pauses->last_ >= kWave / 2) {
      pauses->pause_();
      pauses->last_ = Clock::now();
    }
    const auto started = Clock::now();
    wave = std::min(wave, count - done);
    run_wave(done, wave, task, call);
    done += wave;
    const double growth = kWave / std::max(Clock::now() - started, Clock::duration(1));
    wave = round_up<size_t>(size_t(std::min<double>(wave * growth, INT_MAX)) + 1, threads_);
  }
}

void ThreadPool::run_wave(size_t first, size_t count, const void* task, Call call) {
  if (count <= 1 || threads_ == 1) {
    for (size_t i = 0; i < count; ++i) {
      call(task, first + i);
      progress_.advance();
    }
    return;
  }
  task_ = task;
  call_ = call;
  unfinished_.value.store(count, std::memory_order_relaxed);
  for (int thread = 0; thread < threads_; ++thread) {
    const uint64_t start = first + first_task(thread, count);
    const uint64_t end = first + first_task(thread + 1, count);
    shares_[thread].range.store(end << 32 | start, std::memory_order_release);
  }
  ++generation_.value;
  generation_.wake();
  work(0);
  while (const uint32_t left = unfinished_.value.load(std::memory_order_acquire)) {
    unfinished_.wait_while(left, upcoming_[0]);
  }
  if (failed_.load(std::memory_order_relaxed)) {
    failed_ = false;
    std::rethrow_exception(std::exchange(error_, nullptr));
  }
}

void ThreadPool::work(int thread) {
  for (int offset = 0; offset < threads_; ++offset) {
    uint32_t done = 0;
    std::atomic<uint64_t>& range = shares_[(thread + offset) % threads_].range;
    uint64_t seen = range.load(std::memory_order_relaxed);
    while (uint32_t(seen) < seen >> 32) {
      // A stale `seen` that happens to match claims a task of the current run, which is as good.
      if (!range.compare_exchange_weak(seen, seen + 1, std::memory_order_acquire,
                                       std::memory_order_relaxed)) {
        continue;
      }
      try {
        call_(task_, uint32_t(seen));
      } catch (...) {
        if (!failed_.exchange(true)) error_ = std::current_exception();
      }
      if (thread == 0) progress_.advance();
      ++done;
      ++seen;
    }
    // Counted at once: a look at every other share costs a cache miss for each thread, and the
    // end of the run must not wait for that.
    if (done != 0 && unfinished_.value.fetch_sub(done) == done) return unfinished_.wake();
  }
}

void ThreadPool::serve(int thread) {
  for (;;) {
    const uint32_t generation = generation_.value.load();
    if (stopping_) return;
    work(thread);
    generation_.wait_while(generation, upcoming_[thread]);
  }
}

}  // namespace selfright
