// Drives the thread pool through every hand-over that it has, for ThreadSanitizer to watch.
//
// The tasks touch plain memory on purpose: only the pool's own ordering keeps that free of races.
#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <random>
#include <stdexcept>
#include <thread>
#include <vector>

#include "thread_pool.h"

namespace {

using selfright::Progress;
using selfright::ThreadPool;

void expect(bool holds, const char* what) {
  if (holds) return;
  std::fprintf(stderr, "FAILED: %s\n", what);
  std::exit(1);
}

// Longer than the pool spins, so whoever waits meanwhile goes to sleep.
void nap() { std::this_thread::sleep_for(std::chrono::microseconds(400)); }

// Each run reads what other threads wrote in the run before, as one operation feeds the next.
void chained_runs(ThreadPool& pool, int runs) {
  constexpr size_t kMostTasks = 40;
  std::mt19937 random(pool.threads());
  std::vector<int> before(kMostTasks), after(kMostTasks);
  for (int run = 0; run < runs; ++run) {
    const size_t count = random() % (kMostTasks + 1);
    const size_t slow = random() % (30 * kMostTasks);
    std::vector<int> calls(count);
    pool.expect(run % pool.threads(), before.data(), before.size() * sizeof(int));
    pool.run(count, [&](size_t task) {
      if (task == slow) nap();
      ++calls[task];
      after[task] = before[count - 1 - task] + 1;
    });
    for (size_t task = 0; task < count; ++task) {
      expect(calls[task] == 1, "each task runs once");
      expect(after[task] == before[count - 1 - task] + 1, "a run's writes are seen when it ends");
    }
    before.swap(after);
    if (random() % 50 == 0) nap();
  }
}

void failing_runs(ThreadPool& pool) {
  for (size_t run = 0; run < 200; ++run) {
    bool caught = false;
    try {
      pool.run(16, [&](size_t task) {
        if (task == run % 23) nap();
        if (task % 5 == run % 5) throw std::runtime_error("on purpose");
      });
    } catch (const std::runtime_error&) {
      caught = true;
    }
    expect(caught, "a task's exception reaches the caller");
    chained_runs(pool, 2);
  }
}

// No task ends until all have begun, so this returns only if every sleeping helper is woken.
void every_thread_joins_in(ThreadPool& pool) {
  for (int run = 0; run < 50; ++run) {
    nap();
    std::atomic<int> begun = 0;
    const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(60);
    pool.run(pool.threads(), [&](size_t) {
      begun.fetch_add(1, std::memory_order_relaxed);
      while (begun.load(std::memory_order_relaxed) < pool.threads()) {
        expect(std::chrono::steady_clock::now() < deadline, "sleeping helpers are woken");
        nap();
      }
    });
  }
}

// Another thread uses the pool during each pause, and a pause may give its run up.
void paused_runs(ThreadPool& pool) {
  int pauses = 0;
  const selfright::Pauses pausing([&] {
    std::thread([&] { chained_runs(pool, 5); }).join();
    if (++pauses == 3) throw std::runtime_error("on purpose");
  });
  std::vector<int> calls(200 * pool.threads());
  const auto task = [&](size_t index) {
    nap();
    ++calls[index];
  };
  try {
    while (pauses < 3) pool.run(calls.size(), task);
    expect(false, "a pause's exception reaches the caller");
  } catch (const std::runtime_error&) {
    std::fill(calls.begin(), calls.end(), 0);
  }
  pool.run(calls.size(), task);
  expect(pauses > 3, "a long run pauses");
  expect(std::ranges::all_of(calls, [](int n) { return n == 1; }), "each paused task runs once");
}

}  // namespace

int main() {
  for (const int threads : {1, 2, 3, 8}) {
    alignas(8) std::byte page[Progress::kBytes] = {};
    ThreadPool pool(threads, Progress(page));
    chained_runs(pool, 3000);
    failing_runs(pool);
    every_thread_joins_in(pool);
    paused_runs(pool);
    std::thread([&] { chained_runs(pool, 100); }).join();
    expect(std::any_of(page, page + 8, [](std::byte b) { return b != std::byte{0}; }),
           "work advances the progress counter");
  }
  // Pools end while their helpers are starting, spinning or asleep.
  for (int round = 0; round < 60; ++round) {
    ThreadPool pool(3);
    chained_runs(pool, round % 3);
    if (round % 2) nap();
  }
  std::puts("The thread pool passed.");
}
