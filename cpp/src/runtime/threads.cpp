#include "runtime/threads.hpp"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

#include "runtime/memory.hpp"
#include "runtime/thread_count.hpp"

namespace gramfit::detail {
namespace {

using namespace std::chrono_literals;

constexpr auto kSpinTimeout = 100us;  // about the cost of a sleep and wake-up
constexpr auto kIdleTimeout = 1s;     // then a worker exits
constexpr Index kMaxThreads = 256;
constexpr Index kMaxPartialValues = Index{1} << 28;  // 2 GB of partial sums, on all threads
constexpr Index kMaxBufferedSize = Index{1} << 16;

template <class Done>
void spin_until(Done done) {
  const auto limit = std::chrono::steady_clock::now() + kSpinTimeout;
  while (!done() && std::chrono::steady_clock::now() < limit) std::this_thread::yield();
}

// Worker threads shared by all callers. A caller never blocks on a worker's startup.
class ThreadPool {
 public:
  // The pool is never destroyed, since workers may outlive `main`. A forked child inherits no
  // workers and possibly a locked mutex, so it creates a new pool.
  static ThreadPool& get_instance() {
    static std::once_flag started;
    std::call_once(started, [] {
      current = new ThreadPool;
      pthread_atfork(nullptr, nullptr, [] { current = new ThreadPool; });
    });
    return *current;
  }

  // Runs `caller_task` on this thread, and `worker_task` on up to `worker_count` others. Neither
  // may throw.
  void run(int worker_count, const std::function<void()>& worker_task,
           const std::function<void()>& caller_task) {
    Job job{&worker_task, worker_count};
    {
      const std::scoped_lock lock(mutex_);
      jobs_.push_back(&job);
      has_jobs_ = true;
      start_workers(worker_count);
    }
    for (int i = 0; i < worker_count; ++i) wake_.notify_one();
    caller_task();
    remove_job(job);
    spin_until([&] { return job.active == 0; });
    std::unique_lock lock(mutex_);
    done_.wait(lock, [&] { return job.active == 0; });
  }

 private:
  struct Job {
    const std::function<void()>* worker_task;
    int unclaimed_count;
    std::atomic<int> active = 0;
  };

  void start_workers(int count) {
    for (; worker_count_ < count; ++worker_count_) {
      try {
        std::thread([this] { run_worker(); }).detach();
      } catch (const std::system_error&) {
        return;  // the caller does the work itself
      }
    }
  }

  void remove_job(Job& job) {
    const std::scoped_lock lock(mutex_);
    std::erase(jobs_, &job);
    has_jobs_ = !jobs_.empty();
  }

  void run_worker() {
    std::unique_lock lock(mutex_);
    while (wake_.wait_for(lock, kIdleTimeout, [&] { return !jobs_.empty(); })) {
      Job& job = *jobs_.front();
      if (--job.unclaimed_count == 0) jobs_.erase(jobs_.begin());
      has_jobs_ = !jobs_.empty();
      ++job.active;
      lock.unlock();
      (*job.worker_task)();
      --job.active;
      // Locking prevents a lost wake-up between the caller's predicate check and its wait.
      lock.lock();
      lock.unlock();
      done_.notify_all();
      spin_until([&] { return has_jobs_.load(); });
      lock.lock();
    }
    --worker_count_;
  }

  static inline ThreadPool* current = nullptr;
  std::mutex mutex_;
  std::condition_variable wake_;
  std::condition_variable done_;
  std::vector<Job*> jobs_;
  std::atomic<bool> has_jobs_ = false;
  int worker_count_ = 0;
};

}  // namespace

void parallel_for(Index tasks, const Context& context, const std::function<void(Index)>& work) {
  const Index threads =
      tasks < 2 ? 1 : std::min({tasks, kMaxThreads, Index{resolve_thread_count(context.threads)}});
  if (threads == 1) {
    for (Index task = 0; task < tasks; ++task) {
      if (task > 0 && context.poll) context.poll();
      work(task);
    }
    return;
  }
  std::atomic<Index> next = 0;
  std::atomic_flag failed;
  std::exception_ptr error;
  const auto run_tasks = [&](bool should_poll) {
    try {
      for (Index task = next++; task < tasks; task = next++) {
        work(task);
        if (should_poll && context.poll) context.poll();
      }
    } catch (...) {
      next = tasks;
      if (!failed.test_and_set()) error = std::current_exception();
    }
  };
  ThreadPool::get_instance().run(
      static_cast<int>(threads - 1), [&] { run_tasks(false); }, [&] { run_tasks(true); });
  if (error) std::rethrow_exception(error);
}

void ordered_reduce(Index tasks, Index size, const Context& context,
                    const std::function<void(Index, double*)>& work,
                    const std::function<void(const double*)>& merge) {
  size = round_up(size, 8);
  Context limited = context;
  limited.threads = static_cast<int>(std::min(
      {tasks, Index{resolve_thread_count(context.threads)}, kMaxPartialValues / size + 1}));
  // Extra slots let a thread start another task while an earlier one is still unmerged.
  const Index slots_per_thread = limited.threads > 1 && size <= kMaxBufferedSize ? 4 : 1;
  const Index slots = std::min(tasks, limited.threads * slots_per_thread);
  const Scratch partials(slots * size);
  std::vector<char> finished(slots);
  std::mutex mutex;
  std::condition_variable freed;
  std::atomic<Index> merged = 0;
  bool failed = false;

  parallel_for(tasks, limited, [&](Index task) {
    const auto has_slot = [&] { return task < merged + slots; };
    if (!has_slot()) {
      spin_until(has_slot);
      std::unique_lock lock(mutex);
      freed.wait(lock, [&] { return failed || has_slot(); });
      if (failed) return;
    }
    try {
      double* const sums = partials.data() + task % slots * size;
      std::fill_n(sums, size, 0.0);
      work(task, sums);
      const std::scoped_lock lock(mutex);
      for (finished[task % slots] = 1; finished[merged % slots] != 0; ++merged) {
        finished[merged % slots] = 0;
        merge(partials.data() + merged % slots * size);
      }
      freed.notify_all();
    } catch (...) {
      const std::scoped_lock lock(mutex);
      failed = true;
      freed.notify_all();
      throw;
    }
  });
}

}  // namespace gramfit::detail
