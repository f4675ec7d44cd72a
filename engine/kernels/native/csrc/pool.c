// The thread pool. It has a thread for each core that its rank might use, and any of them may join or leave
// between two tasks (cores.h). So nothing waits for a thread: a kernel ends when its tasks have, and the
// thread that ends the last one starts the next kernel.
//
// A kernel's tasks are divided into shares of consecutive ones, so that a thread reads consecutive weights.
// A thread takes tasks from the front of its own share, and then steals from the back of the others.
//
// Nothing relies on x86's order of memory accesses. The atomics here, in cores.c and in all_reduce.c are
// sequentially consistent unless they name an order. A kernel's plain fields are published by the store to
// `unclaimed`, and a task's results by the decrement of `unfinished`.
#define _GNU_SOURCE
#include "pool.h"

#include <pthread.h>
#include <sched.h>
#include <stdlib.h>
#include <unistd.h>

#include "cores.h"
#include "vector.h"

enum { SPINS_BEFORE_YIELD = 200, SPINS_BEFORE_USLEEP = 20000 };
enum {
    LINGER_NS = 400000,             // a thread keeps its core this long after a run, for the next one
    DEFAULT_PATIENCE_NS = 1000000,  // before a take-over, for a thread that has had no task to go by
};
enum { IDLE, RUNNING, CLOSING };

typedef struct {
    _Alignas(64) atomic_ullong unclaimed;  // a range of tasks: start << 32 | stop
    atomic_llong unfinished;
} share;

typedef struct {
    uint32_t share, number;
} task;

struct pool_thread {
    _Alignas(64) atomic_ullong offered;  // 0, or a task that may be taken over: (share << 32 | number) + 1
    task current;
    int took_over;  // the current task; it is not offered again, so that it surely ends
    int index, cpu, own_share;
    unsigned membership_seen;
    core core;
    pool *pool;
    pthread_t id;
    _Alignas(64) atomic_int has_core;
    share share;
};

struct pool {
    _Alignas(64) atomic_uint state;
    atomic_uint kernels_started;
    atomic_uint membership;  // rises when a thread gets or loses its core
    atomic_int threads_with_core, num_shares;
    int num_threads;

    // The run, and its current kernel. Only the thread that starts a kernel writes these, and only a thread
    // that has one of its tasks reads them.
    _Alignas(64) const segment *segment, *end;
    const call *call;
    int64_t next_call, scratch_bytes;
    context shared;

    _Alignas(64) atomic_int unfinished_shares;
    pool_thread threads[];
};

void spin_wait(int64_t spins) {
    if (spins > SPINS_BEFORE_USLEEP) usleep(50);
    else if (spins > SPINS_BEFORE_YIELD) sched_yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");  // YIELD does nothing on a core with one thread
#endif
}

void offer_task(const context *c) {
    pool_thread *t = c->thread;
    if (t && !t->took_over) t->offered = ((uint64_t)t->current.share << 32 | t->current.number) + 1;
}

int keep_task(const context *c) {
    pool_thread *t = c->thread;
    return !t || t->took_over || atomic_exchange(&t->offered, 0);
}

// Starts the next kernel that has several tasks, or returns false at the end of the run. It runs any kernel
// with a single task by itself, in the scratch with this index.
static int start_next_kernel(pool *p, int index) {
    context *c = &p->shared;
    for (; p->segment < p->end; p->segment++, p->next_call = 0)
        while (p->next_call < p->segment->count && p->segment->rows) {
            const call *next = p->call = &p->segment->calls[p->next_call++];
            const int threads = p->threads_with_core;
            c->rows = p->segment->rows, c->batch = p->segment->batch;
            c->threads = MAX(threads, 1);
            const int64_t tasks = c->tasks = next->kernel->count_tasks(c, next->arguments);
            if (!tasks) continue;
            if (tasks == 1) {
                context own = *c;
                own.scratch += index * p->scratch_bytes;
                next->kernel->run_task(&own, next->arguments, 0);
                continue;
            }
            const int shares = (int)MIN(c->threads, tasks);
            p->num_shares = p->unfinished_shares = shares;
            for (int i = 0; i < shares; i++) {
                const uint64_t start = (uint64_t)(tasks * i / shares), stop = tasks * (i + 1) / shares;
                share *s = &p->threads[i].share;
                atomic_store_explicit(&s->unfinished, stop - start, memory_order_relaxed);
                atomic_store_explicit(&s->unclaimed, start << 32 | stop, memory_order_release);
            }
            p->kernels_started++;
            return 1;
        }
    return 0;
}

static void run_task(pool_thread *self, task t, int took_over) {
    pool *p = self->pool;
    context c = p->shared;
    c.thread = self;
    c.scratch += self->index * p->scratch_bytes;
    self->current = t;
    self->took_over = took_over;
    if (!p->call->kernel->run_task(&c, p->call->arguments, t.number)) return;
    if (--p->threads[t.share].share.unfinished || --p->unfinished_shares) return;
    if (!start_next_kernel(p, self->index)) {
        p->state = IDLE;
        futex_wake(&p->state);
    }
}

// Whatever it claims is a task of the current kernel, since that cannot end before the task has.
static int claim_from(pool *p, int index, int from_front, task *claimed) {
    atomic_ullong *unclaimed = &p->threads[index].share.unclaimed;
    for (unsigned long long range = *unclaimed; range >> 32 < (uint32_t)range;)
        if (atomic_compare_exchange_weak(unclaimed, &range, from_front ? range + (1ull << 32) : range - 1)) {
            *claimed = (task){index, (uint32_t)(from_front ? range >> 32 : range - 1)};
            return 1;
        }
    return 0;
}

// It gives up when the next kernel starts, so that the thread begins that one with its own share.
static int claim_task(pool_thread *self, unsigned kernel, task *claimed) {
    pool *p = self->pool;
    if (self->membership_seen != p->membership) {
        self->membership_seen = p->membership;
        self->own_share = 0;
        for (int i = 0; i < self->index; i++) self->own_share += p->threads[i].has_core;
    }
    const int shares = p->num_shares;
    for (int i = 0; i < shares && p->kernels_started == kernel; i++)
        if (claim_from(p, (self->own_share + i) % shares, i == 0, claimed)) return 1;
    return 0;
}

static int take_over_task(pool *p, task *taken) {
    for (int i = 0; i < p->num_threads; i++) {
        const uint64_t offered = p->threads[i].offered ? atomic_exchange(&p->threads[i].offered, 0) : 0;
        if (offered) {
            *taken = (task){(offered - 1) >> 32, (uint32_t)(offered - 1)};
            return 1;
        }
    }
    return 0;
}

// Runs tasks until the thread loses its core, or the pool has been idle for a while.
static void work(pool_thread *self) {
    pool *p = self->pool;
    unsigned kernel = p->kernels_started - 1;
    int64_t now = now_ns(), idle_since = now, patience = 0, spins = 0;
    for (int may_claim = 1; hold_core(&self->core, now);) {
        if (kernel != p->kernels_started) {
            kernel = p->kernels_started;
            may_claim = 1, idle_since = now, patience = DEFAULT_PATIENCE_NS, spins = 0;
        }
        task t;
        may_claim = may_claim && claim_task(self, kernel, &t);
        if (may_claim || (now - idle_since > patience && take_over_task(p, &t))) {
            run_task(self, t, !may_claim);
            idle_since = now_ns();
            patience = (idle_since - now) * 5 / 4;  // a task that began before this one ended is then late
            now = idle_since;
            continue;
        }
        if (p->state != RUNNING && now - idle_since > LINGER_NS) return;
        spin_wait(p->state == RUNNING ? spins++ : SPINS_BEFORE_USLEEP);
        now = now_ns();
    }
}

static void set_has_core(pool_thread *self, int has_core) {
    self->has_core = has_core;
    self->pool->threads_with_core += has_core ? 1 : -1;
    self->pool->membership++;
}

static void pin_to(int cpu) {
    cpu_set_t set;
    CPU_ZERO(&set);
    CPU_SET(cpu, &set);
    sched_setaffinity(0, sizeof set, &set);
}

static void *thread_main(void *argument) {
    pool_thread *self = argument;
    pool *p = self->pool;
    if (self->cpu >= 0) pin_to(self->cpu);
    while (p->state != CLOSING) {
        if (p->state == IDLE) {
            release_core(&self->core);
            futex_wait(&p->state, IDLE, 0);
        } else if (hold_core(&self->core, now_ns())) {
            set_has_core(self, 1);
            work(self);
            set_has_core(self, 0);
        } else {
            release_core(&self->core);
            wait_for_core(&self->core);
        }
    }
    return NULL;
}

pool *pool_open(int threads, const int32_t *cpus, void *leases, const uint8_t *rights, unsigned rank) {
    pool *p = aligned_alloc(_Alignof(pool), sizeof(pool) + (size_t)threads * sizeof(pool_thread));
    if (!p) return NULL;
    *p = (pool){0};
    for (int i = 0; i < threads; p->num_threads = ++i) {
        const core c = {(core_lease *)leases + i, (const _Atomic uint8_t *)rights + i, rank};
        p->threads[i] = (pool_thread){.pool = p, .index = i, .cpu = cpus[i], .core = c};
        if (pthread_create(&p->threads[i].id, NULL, thread_main, &p->threads[i])) {
            pool_close(p);
            return NULL;
        }
    }
    return p;
}

void pool_close(pool *p) {
    p->state = CLOSING;
    futex_wake(&p->state);
    for (int i = 0; i < p->num_threads; i++) pthread_join(p->threads[i].id, NULL);
    free(p);
}

void pool_run(pool *p, const segment *segments, int64_t count, char *scratch, int64_t scratch_bytes_per_thread) {
    p->segment = segments;
    p->end = segments + count;
    p->next_call = 0;
    p->scratch_bytes = scratch_bytes_per_thread;
    p->shared = (context){.scratch = scratch};
    p->state = RUNNING;
    if (start_next_kernel(p, p->num_threads)) {
        // Borrowers leave at once. Otherwise our threads would wait until Linux preempts them.
        const int64_t now = now_ns();
        for (int i = 0; i < p->num_threads; i++) {
            const core *c = &p->threads[i].core;
            if (*c->right == OWNED) hold_core(c, now);
        }
        futex_wake(&p->state);
        while (p->state == RUNNING) futex_wait(&p->state, RUNNING, 0);
    }
    p->state = IDLE;
}
