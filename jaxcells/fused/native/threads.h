// Loops on XLA's thread pool. The caller takes the items that no thread has started, and waits only
// for those that one has. So it finishes even if the pool is busy or absent.
#pragma once

#include <pthread.h>
#include <sched.h>
#include <stdint.h>

#include <atomic>
#include <new>

#include "ffi.h"

namespace threads {

// Linux may wake a thread on the core of its waker, and leave it there for longer than a call takes.
#ifdef __linux__
inline int this_core() { return sched_getcpu(); }

inline void move_off(int core) {
  cpu_set_t allowed;
  if (core < 0 || core != this_core() || sched_getaffinity(0, sizeof allowed, &allowed)) return;
  cpu_set_t others = allowed;
  CPU_CLR(core, &others);
  if (!sched_setaffinity(0, sizeof others, &others)) sched_setaffinity(0, sizeof allowed, &allowed);
}
#else
inline int this_core() { return -1; }
inline void move_off(int) {}
#endif

// One loop, whose items come in phases of equal size. An item waits for all earlier phases.
// Whoever leaves the loop last deletes it, and that may be long after the call has returned.
class Loop {
 public:
  using Body = void (*)(const void* context, int64_t phase, int64_t item);

  Loop(int64_t phases, int64_t items, Body body, const void* context)
      : count_(phases * items), items_(items), body_(body), context_(context) {}

  void invite(const ffi::Call& call) {
    members_.fetch_add(1);
    if (!call.schedule(help, this)) members_.fetch_sub(1);
  }

  void work() {
    for (int64_t index; (index = next_.fetch_add(1)) < count_;) {
      wait_for(index / items_);
      body_(context_, index / items_, index % items_);
      if ((finished_.fetch_add(1) + 1) % items_ == 0) {
        pthread_mutex_lock(&mutex_);
        pthread_cond_broadcast(&phase_finished_);
        pthread_mutex_unlock(&mutex_);
      }
    }
  }

  void wait_for(int64_t phases) {
    for (int spin = 0; spin < SPINS; ++spin) {
      if (finished_.load() >= phases * items_) return;
    }
    pthread_mutex_lock(&mutex_);
    while (finished_.load() < phases * items_) pthread_cond_wait(&phase_finished_, &mutex_);
    pthread_mutex_unlock(&mutex_);
  }

  void leave() {
    if (members_.fetch_sub(1) == 1) delete this;
  }

 private:
  static constexpr int SPINS = 200000;  // about as long as it takes to sleep and be woken

  ~Loop() {
    pthread_cond_destroy(&phase_finished_);
    pthread_mutex_destroy(&mutex_);
  }

  static void help(void* data) {
    Loop* loop = static_cast<Loop*>(data);
    (void)loop->members_.load();  // Pairs with `invite`: a sanitiser cannot see into the pool.
    if (loop->next_.load() < loop->count_) move_off(loop->callers_core_);
    loop->work();
    loop->leave();
  }

  const int callers_core_ = this_core();
  const int64_t count_, items_;
  const Body body_;
  const void* const context_;  // alive only while an item is unfinished
  std::atomic<int64_t> next_{0}, finished_{0}, members_{1};
  pthread_mutex_t mutex_ = PTHREAD_MUTEX_INITIALIZER;
  pthread_cond_t phase_finished_ = PTHREAD_COND_INITIALIZER;
};

class Pool {
 public:
  explicit Pool(const ffi::Call& call) : call_(call), size_(call.pool_size()) {}

  // How many threads so many multiply-adds are worth.
  int64_t threads_for(int64_t work) const {
    const int64_t worth = work / LEAST_WORK, count = worth < size_ ? worth : size_;
    return count > 1 ? count : 1;
  }

  // Calls `body(phase, item)` for all items of each phase in turn.
  template <class Body>
  void for_each(int64_t phases, int64_t items, int64_t threads, const Body& body) {
    const Loop::Body erased = [](const void* context, int64_t phase, int64_t item) {
      (*static_cast<const Body*>(context))(phase, item);
    };
    Loop* loop = new (std::nothrow) Loop(phases, items, erased, &body);
    if (!loop) return run_out_of_memory();
    for (int64_t helper = 1; helper < threads && helper < items; ++helper) loop->invite(call_);
    if (threads > 1) sched_yield();  // So that a thread woken on this core can move off it.
    loop->work();
    loop->wait_for(phases);
    loop->leave();
  }

  void run_out_of_memory() { failed_ = true; }

  // For the handler to return.
  XLA_FFI_Error* status() const {
    if (!failed_) return nullptr;
    return call_.error("A fused kernel ran out of memory.", XLA_FFI_Error_Code_RESOURCE_EXHAUSTED);
  }

 private:
  static constexpr int64_t LEAST_WORK = 2000000;

  const ffi::Call& call_;
  const int64_t size_;
  std::atomic<bool> failed_{false};
};

}  // namespace threads
