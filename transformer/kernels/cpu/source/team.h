// A small thread pool, which spreads one call's work over the cores that no JAX device is using.
#pragma once

#include <immintrin.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <functional>
#include <mutex>
#include <system_error>
#include <thread>
#include <utility>
#include <vector>

// A caller and its worker threads. A call lasts microseconds, so workers spin for a while before they sleep.
class Team {
 public:
  // Calls work(part) for each part. The caller takes any part that no worker has begun, so it never waits for one
  // to wake.
  static void run_parts(int parts, const std::function<void(int)>& work) {
    if (parts == 1) return work(0);
    Team* team = acquire();
    team->run(parts, work);
    std::lock_guard guard(idle_lock);
    idle.push_back(team);
    if (team->failure) std::rethrow_exception(std::exchange(team->failure, nullptr));
  }

 private:
  static constexpr std::chrono::microseconds SPIN_TIME{200};
  static inline std::mutex idle_lock;
  static inline std::vector<Team*>& idle = *new std::vector<Team*>;  // Teams outlive the program's destructors.

  const std::function<void(int)>* work = nullptr;
  std::atomic<int> unclaimed{0}, unfinished{0}, sleepers{0};
  int workers = 0;
  std::exception_ptr failure;  // Kept until every part has ended, since they all use the caller's stack.
  std::mutex lock;
  std::condition_variable wake_up;

  static Team* acquire() {
    std::lock_guard guard(idle_lock);
    if (idle.empty()) return new Team;
    Team* team = idle.back();
    idle.pop_back();
    return team;
  }

  void run(int parts, const std::function<void(int)>& new_work) {
    try {
      for (; workers < parts - 1; workers++) std::thread([this] { worker_loop(); }).detach();
    } catch (const std::system_error&) {  // If no more threads can be started, the existing ones do all the parts.
    }
    work = &new_work, unfinished = parts, unclaimed = parts;
    if (sleepers) {
      std::lock_guard guard(lock);
      wake_up.notify_all();
    }
    take_parts();
    for (int spins = 0; unfinished; spins++) spins < 4096 ? _mm_pause() : std::this_thread::yield();
  }

  void take_parts() {
    for (int left = unclaimed; left > 0; left = unclaimed) {
      if (!unclaimed.compare_exchange_weak(left, left - 1)) continue;
      try {
        (*work)(left - 1);
      } catch (...) {
        std::lock_guard guard(lock);
        failure = std::current_exception();
      }
      unfinished--;
    }
  }

  [[noreturn]] void worker_loop() {
    for (;;) {
      const auto deadline = std::chrono::steady_clock::now() + SPIN_TIME;
      while (!unclaimed && std::chrono::steady_clock::now() < deadline) _mm_pause();
      if (!unclaimed) {
        std::unique_lock guard(lock);
        sleepers++;
        wake_up.wait(guard, [this] { return unclaimed > 0; });
        sleepers--;
      }
      take_parts();
    }
  }
};

// Returns how many parts it pays to divide `items` into, when each item costs about `cycles`.
inline int parts_for(int threads, int64_t items, int64_t cycles) {
  constexpr int64_t MIN_CYCLES = 8000;
  return std::max<int64_t>(std::min({int64_t{threads}, items, items * cycles / MIN_CYCLES}), 1);
}

// Calls work(part, first, stop) for ranges that together cover the items.
template <class Work>
void parallel_for(int parts, int64_t items, Work work) {
  Team::run_parts(parts, [&](int part) { work(part, items * part / parts, items * (part + 1) / parts); });
}
