// Task scheduling. The partitioning does not depend on the thread count, so results are bitwise reproducible.
#pragma once

#include <dlfcn.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <new>
#include <system_error>
#include <thread>
#include <vector>

// Calls work(thread_index) on up to `thread_count` threads. It uses torch's OpenMP pool if there is one:
// those threads spin-wait after each torch operation, so new threads would compete with them for cores.
template <typename Work>
void run_on_threads(int thread_count, Work work) {
    using ParallelFunction = void (*)(void (*)(void*), void*, unsigned, unsigned);
    static const auto gomp_parallel =
        reinterpret_cast<ParallelFunction>(dlsym(RTLD_DEFAULT, "GOMP_parallel"));
    static const auto get_thread_index =
        reinterpret_cast<int (*)()>(dlsym(RTLD_DEFAULT, "omp_get_thread_num"));
    if (gomp_parallel && get_thread_index)
        return gomp_parallel([](void* shared) { (*static_cast<Work*>(shared))(get_thread_index()); }, &work,
                             thread_count, 0);

    std::vector<std::thread> workers;
    workers.reserve(thread_count);
    try {
        for (int i = 1; i < thread_count; ++i) workers.emplace_back(work, i);
    } catch (const std::system_error&) {
        // The threads that started steal the remaining tasks.
    }
    work(0);
    for (std::thread& worker : workers) worker.join();
}

// Calls task(0) to task(count - 1). Tasks are assigned round-robin, so a thread gets the same data at each
// step and finds it in its own cache. A thread whose queue is empty steals from the other queues.
template <typename Task>
void parallel_for(int64_t count, int thread_count, const Task& task, bool reverse = false) {
    if (thread_count == 1 || count < 2) {
        for (int64_t i = 0; i < count; ++i) task(reverse ? count - 1 - i : i);
        return;
    }
    struct alignas(64) WorkQueue {
        std::atomic<int64_t> next_task{0};
    };
    std::vector<WorkQueue> queues(std::min<int64_t>(thread_count, count));
    const int queue_count = queues.size();
    std::atomic<bool> out_of_memory{false};
    run_on_threads(thread_count, [&](int thread_index) {
        try {
            for (int offset = 0; offset < queue_count; ++offset) {
                const int queue_index = (thread_index + offset) % queue_count;
                const int64_t task_count = (count - queue_index + queue_count - 1) / queue_count;
                for (int64_t i; (i = queues[queue_index].next_task++) < task_count;)
                    task(queue_index + queue_count * (reverse ? task_count - 1 - i : i));
            }
        } catch (const std::bad_alloc&) {
            out_of_memory = true;
        }
    });
    if (out_of_memory) throw std::bad_alloc();
}

// As parallel_for, for equal tasks that together take far less than a time slice of the scheduler. If another
// process holds a core, each call waits a whole slice for that thread. So after a call that took longer than
// one thread would have, calls run on one thread for a multiple of the lost time.
template <typename Task>
void parallel_for_with_backoff(int64_t count, int thread_count, const Task& task) {
    using Clock = std::chrono::steady_clock;
    constexpr int kBackoffFactor = 20;
    constexpr Clock::duration kMaxBackoff = std::chrono::milliseconds(500);
    static thread_local Clock::time_point backoff_end;
    const Clock::time_point start = Clock::now();
    if (thread_count == 1 || start < backoff_end) return parallel_for(count, 1, task);
    std::vector<Clock::duration> durations(count);
    parallel_for(count, thread_count, [&](int64_t index) {
        const Clock::time_point task_start = Clock::now();
        task(index);
        durations[index] = Clock::now() - task_start;
    });
    const Clock::time_point end = Clock::now();
    const Clock::duration lost = end - start - count * *std::min_element(durations.begin(), durations.end());
    backoff_end = end + std::min(kBackoffFactor * lost, kMaxBackoff);
}

// Calls solve(problem, thread_count) for `count` problems, each divisible into `partition_count` tasks.
// Problems run on one thread each while they fill all threads; the remainder run one at a time on all
// threads. Returns 0, or 1 if an allocation failed.
template <typename Solve>
int schedule_problems(int64_t count, int partition_count, int thread_count, const Solve& solve) {
    const int64_t remainder = count % thread_count,
                  single_threaded_count = remainder < partition_count ? count - remainder : count;
    try {
        parallel_for(single_threaded_count, thread_count, [&](int64_t problem) { solve(problem, 1); });
        for (int64_t problem = single_threaded_count; problem < count; ++problem)
            solve(problem, thread_count);
    } catch (const std::bad_alloc&) {
        return 1;
    }
    return 0;
}
