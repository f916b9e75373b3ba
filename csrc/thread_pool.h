// Runs numbered tasks on a fixed set of threads, the caller among them.
//
// Each thread starts on its own share of the tasks, which keeps its memory reads consecutive, and
// then takes from the others. A run ends when its tasks are done, not when every thread has shown
// up: a thread that is asleep, or has lost its core, holds nobody back.
#pragma once

#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <functional>
#include <memory>
#include <thread>
#include <vector>

#include "progress.h"

namespace selfright {

// While one exists, its thread's runs go in short waves, and `pause` is called between them. It may
// block while another thread uses the pool, or throw to give the run up. A kernel needs no care for
// this: scratch memory that outlives a task belongs to the thread that started the run.
class Pauses {
 public:
  explicit Pauses(std::function<void()> pause);
  ~Pauses();
  Pauses(const Pauses&) = delete;
  Pauses& operator=(const Pauses&) = delete;

 private:
  friend class ThreadPool;

  const std::function<void()> pause_;
  std::chrono::steady_clock::time_point last_ = std::chrono::steady_clock::now();
};

class ThreadPool {
 public:
  explicit ThreadPool(int threads, Progress progress = Progress());
  ~ThreadPool();

  int threads() const { return threads_; }
  const Progress& progress() const { return progress_; }

  // Calls task(i) once for each i in [0, count), and rethrows the first exception of any.
  // One caller at a time; a task may not call run.
  template <class Task>
  void run(size_t count, const Task& task) {
    dispatch(count, &task, [](const void* t, size_t i) { (*static_cast<const Task*>(t))(i); });
  }

  // Where a thread's share of `count` tasks starts.
  uint64_t first_task(int thread, size_t count) const {
    return (uint64_t(count) * thread + threads_ - 1) / threads_;
  }

  // Names what `thread` will read in a later run. While it waits for others, it fetches that, so
  // that memory is not idle between two runs. The memory need not outlive the call.
  void expect(int thread, const void* start, size_t bytes);

  // While it is set, each run is handed to it, with a function that does every task on the caller.
  std::function<void(size_t count, const std::function<void()>& work)> surveyor;

 private:
  using Call = void (*)(const void*, size_t);

  // The next task in the low half, and the end in the high half.
  struct alignas(128) Share {
    std::atomic<uint64_t> range{0};
  };

  // Addresses that are yet to be prefetched. A race can only waste a fetch.
  struct alignas(128) Upcoming {
    std::atomic<uintptr_t> start{0};
    std::atomic<uintptr_t> end{0};
    // The waiting thread's own.
    alignas(128) uintptr_t begun = 0;
    uintptr_t at = 0;
    void fetch_some();
  };

  // A number that threads can wait on: they spin briefly, then sleep.
  struct alignas(128) Signal {
    std::atomic<uint32_t> value{0};
    std::atomic<uint32_t> sleepers{0};
    void wait_while(uint32_t old, Upcoming& upcoming);
    void wake();
  };

  void dispatch(size_t count, const void* task, Call call);
  void run_wave(size_t first, size_t count, const void* task, Call call);
  void work(int thread);
  void serve(int thread);
  void stop();

  const int threads_;
  const Progress progress_;
  std::unique_ptr<Share[]> shares_;
  std::unique_ptr<Upcoming[]> upcoming_;
  std::vector<std::thread> helpers_;
  // Read only by a thread that holds a task, so they cannot change under it.
  const void* task_ = nullptr;
  Call call_ = nullptr;
  std::exception_ptr error_;
  std::atomic<bool> failed_{false};
  std::atomic<bool> stopping_{false};
  Signal generation_;
  Signal unfinished_;
};

}  // namespace selfright
