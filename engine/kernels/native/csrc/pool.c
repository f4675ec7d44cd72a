// The thread pool. A whole list of kernels runs on one wake-up, with spinning barriers between.
#define _GNU_SOURCE
#include "pool.h"

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <unistd.h>

#include "vector.h"

enum { SPINS_BEFORE_YIELD = 500, SPINS_BEFORE_USLEEP = 20000, SPINS_BEFORE_BLOCKING = 1500 };
enum { STEAL_FROM_THREADS = 3 };  // how many other threads' shares a thread may steal tasks from

typedef struct {
    _Alignas(64) atomic_llong claimed;  // tasks taken from this thread's share
    pool *pool;
    int index, core;
    pthread_t id;
} pool_thread;

struct pool {
    _Alignas(64) atomic_int arrived;
    _Alignas(64) atomic_uint barriers;
    _Alignas(64) atomic_uint runs;
    const call *calls;  // NULL tells the threads to exit
    int64_t count, scratch_bytes;
    context shared;
    pthread_mutex_t lock;
    pthread_cond_t woken;
    pool_thread threads[];  // the first is the thread that calls pool_run
};

void spin_wait(int64_t spins) {
    if (spins > SPINS_BEFORE_USLEEP) usleep(50);
    else if (spins > SPINS_BEFORE_YIELD) sched_yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#endif
}

void barrier(const context *c) {
    pool *p = c->pool;
    unsigned passed = atomic_load(&p->barriers);
    if (atomic_fetch_add(&p->arrived, 1) + 1 == c->threads) {
        atomic_store_explicit(&p->arrived, 0, memory_order_relaxed);
        for (int i = 0; i < c->threads; i++)
            atomic_store_explicit(&p->threads[i].claimed, 0, memory_order_relaxed);
        atomic_store_explicit(&p->barriers, passed + 1, memory_order_release);
    }
    for (int64_t spins = 0; atomic_load(&p->barriers) == passed; spins++) spin_wait(spins);
}

int64_t claim_task(const context *c, int64_t count) {
    for (int i = 0; i < MIN(c->threads, 1 + STEAL_FROM_THREADS); i++) {
        context owner = {.thread = (c->thread + i) % c->threads, .threads = c->threads};
        span share = my_share(&owner, count);
        int64_t task = share.start + atomic_fetch_add(&c->pool->threads[owner.thread].claimed, 1);
        if (task < share.stop) return task;
    }
    return -1;
}

static void run_calls(pool *p, int thread) {
    // Copied first: after the last barrier the caller may already be setting up the next run.
    context c = p->shared;
    const call *calls = p->calls, *end = calls + p->count;
    c.thread = thread;
    c.scratch += thread * p->scratch_bytes;
    for (; calls < end; calls++) {
        calls->kernel(&c, calls->arguments);
        barrier(&c);
    }
}

// Without pinning, Linux wakes a thread on the core of the thread that woke it, and the two share that core.
static void pin_to_core(int core) {
    static _Thread_local int current = -1;
    if (core < 0 || core == current) return;
    cpu_set_t set;
    CPU_ZERO(&set);
    CPU_SET(current = core, &set);
    sched_setaffinity(0, sizeof set, &set);
}

static void *thread_main(void *argument) {
    pool_thread *self = argument;
    pool *p = self->pool;
    pin_to_core(self->core);
    for (unsigned done = 0;; done++) {
        for (int spins = 0; spins < SPINS_BEFORE_BLOCKING && atomic_load(&p->runs) == done; spins++)
            spin_wait(0);
        pthread_mutex_lock(&p->lock);
        while (atomic_load(&p->runs) == done) pthread_cond_wait(&p->woken, &p->lock);
        pthread_mutex_unlock(&p->lock);
        if (!p->calls) return NULL;
        run_calls(p, self->index);
    }
}

static void wake_threads(pool *p) {
    pthread_mutex_lock(&p->lock);
    atomic_fetch_add(&p->runs, 1);
    pthread_mutex_unlock(&p->lock);
    pthread_cond_broadcast(&p->woken);
}

// NULL if the system refuses the memory or a thread.
pool *pool_open(int threads, const int32_t *cores) {
    pool *p = aligned_alloc(_Alignof(pool), sizeof(pool) + (size_t)threads * sizeof(pool_thread));
    if (!p) return NULL;
    *p = (pool){.shared = {.pool = p}, .lock = PTHREAD_MUTEX_INITIALIZER, .woken = PTHREAD_COND_INITIALIZER};
    for (int i = 0; i < threads; p->shared.threads = ++i) {
        p->threads[i] = (pool_thread){.pool = p, .index = i, .core = cores[i]};
        if (i && pthread_create(&p->threads[i].id, NULL, thread_main, &p->threads[i])) {
            pool_close(p);
            return NULL;
        }
    }
    return p;
}

void pool_close(pool *p) {
    p->calls = NULL;
    wake_threads(p);
    for (int i = 1; i < p->shared.threads; i++) pthread_join(p->threads[i].id, NULL);
    free(p);
}

void pool_run(pool *p, const call *calls, int64_t count, int64_t rows, const batch *batch, char *scratch,
              int64_t scratch_bytes_per_thread) {
    if (!count || !rows) return;
    pin_to_core(p->threads[0].core);
    p->calls = calls;
    p->count = count;
    p->scratch_bytes = scratch_bytes_per_thread;
    p->shared.rows = rows;
    p->shared.batch = batch;
    p->shared.scratch = scratch;
    wake_threads(p);
    run_calls(p, 0);
}
