#include "pool.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#ifdef __x86_64__
#include <xmmintrin.h>
#endif

enum {
    SPINS_BEFORE_YIELDING = 512,
    // A worker stays awake for this long, which bridges Python's work between two steps.
    SPIN_NANOSECONDS = 400 * 1000,
    // A leader that has just left will most likely be back, so its core is not given away.
    ABSENCE_NANOSECONDS = 3 * 1000 * 1000,
    NAP_NANOSECONDS = 20 * 1000,
};

// The indices that one member starts with. The same thread so meets the same weights at every step.
typedef struct {
    _Alignas(LINE) atomic_int next;
    int end;
} Share;

typedef struct {
    _Alignas(LINE) _Atomic(Team *) team;
    atomic_int rank;
    bool is_asleep;
    int number;
    Pool *pool;
    pthread_t thread;
    pthread_cond_t woken;
} Worker;

struct Team {
    _Alignas(LINE) atomic_uint round;  // Odd while its tasks may be taken.
    Task *task;
    const void *context;
    int share_count;
    Share *shares;
    _Alignas(LINE) atomic_int helping;  // Workers that are inside the round.
    _Alignas(LINE) atomic_int size;
    Pool *pool;
    bool is_busy, is_counted;
    pthread_t leader;
    int64_t left_at;
    unsigned leaders_float_mode;
};

struct Pool {
    int threads, started;
    unsigned forks;
    atomic_bool is_closing;
    Team *teams;
    Worker *workers;
    pthread_cond_t vacated;
    _Alignas(LINE) atomic_int sleepers;  // Of the workers that have a team.
};

static pthread_mutex_t shared = PTHREAD_MUTEX_INITIALIZER;
static unsigned forks;

void lock_shared(void) { pthread_mutex_lock(&shared); }
void unlock_shared(void) { pthread_mutex_unlock(&shared); }

static void note_fork(void) {
    forks++;
    unlock_shared();
}

__attribute__((constructor)) static void watch_forks(void) {
    pthread_atfork(lock_shared, unlock_shared, note_fork);
}

int64_t nanoseconds(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * INT64_C(1000000000) + time.tv_nsec;
}

// Every thread must round alike. On x86 denormals are flushed too, since they are a hundred times slower.
#ifdef __x86_64__
enum { OUR_FLOAT_MODE = 0x9FC0 };
#else
enum { OUR_FLOAT_MODE = 0 };
#endif

static unsigned swap_float_mode(unsigned mode) {
    uint64_t before = mode;
#if defined(__x86_64__)
    before = _mm_getcsr();
    _mm_setcsr(mode);
#elif defined(__aarch64__)
    __asm__ volatile("mrs %0, fpcr\n\tmsr fpcr, %1" : "=&r"(before) : "r"((uint64_t)mode) : "memory");
#endif
    return before;
}

typedef struct {
    int spins;
    int64_t since;
} Wait;

// Spins, and soon offers the core to whoever else wants it. False once it is time to sleep.
static bool keep_waiting(Wait *wait) {
    if (++wait->spins < SPINS_BEFORE_YIELDING) {
#if defined(__x86_64__)
        _mm_pause();
#elif defined(__aarch64__)
        __asm__ volatile("isb");
#endif
        return true;
    }
    if (!wait->since) wait->since = nanoseconds();
    sched_yield();
    return nanoseconds() - wait->since < SPIN_NANOSECONDS;
}

static void run_tasks(Team *team, int rank, int thread) {
    for (int turn = 0; turn < team->share_count; turn++) {
        Share *share = &team->shares[(rank + turn) % team->share_count];
        while (atomic_load_explicit(&share->next, memory_order_relaxed) < share->end) {
            int index = atomic_fetch_add_explicit(&share->next, 1, memory_order_relaxed);
            if (index < share->end) team->task(team->context, index, thread);
        }
    }
}

static void sleep_until_needed(Worker *worker) {
    lock_shared();
    worker->is_asleep = true;
    if (worker->team) worker->pool->sleepers++;
    while (worker->is_asleep && !worker->pool->is_closing) pthread_cond_wait(&worker->woken, &shared);
    unlock_shared();
}

static void *work(void *argument) {
    Worker *worker = argument;
    swap_float_mode(OUR_FLOAT_MODE);
    Team *last_team = NULL;
    unsigned last_round = 0;
    for (Wait wait = {0}; !worker->pool->is_closing;) {
        Team *team = worker->team;
        unsigned round = team ? team->round : 0;
        if (round % 2 && (team != last_team || round != last_round)) {
            // Either the leader sees this count, or this thread sees that the round has closed.
            team->helping++;
            if (team->round == round) run_tasks(team, worker->rank, worker->pool->threads + worker->number);
            team->helping--;
            last_team = team, last_round = round, wait = (Wait){0};
        } else if (!team || !keep_waiting(&wait)) {
            sleep_until_needed(worker);
            wait = (Wait){0};
        }
    }
    return NULL;
}

static void count_sleepers(Pool *pool) {
    int count = 0;
    for (int i = 0; i < pool->started; i++) count += pool->workers[i].is_asleep && pool->workers[i].team;
    pool->sleepers = count;
}

static void wake_members(Team *team) {
    Pool *pool = team->pool;
    lock_shared();
    for (Worker *worker = pool->workers; worker < pool->workers + pool->started; worker++)
        if (worker->is_asleep && worker->team == team) {
            worker->is_asleep = false;
            pthread_cond_signal(&worker->woken);
        }
    count_sleepers(pool);
    unlock_shared();
}

void team_run(Team *team, int count, Task *task, const void *context) {
    int size = min(team->size, count);
    if (size <= 1) {
        for (int index = 0; index < count; index++) task(context, index, team_number(team));
        return;
    }
    team->task = task, team->context = context, team->share_count = size;
    for (int rank = 0; rank < size; rank++) {
        atomic_store_explicit(&team->shares[rank].next, (int64_t)count * rank / size, memory_order_relaxed);
        team->shares[rank].end = (int64_t)count * (rank + 1) / size;
    }
    team->round++;
    if (team->pool->sleepers) wake_members(team);
    run_tasks(team, 0, team_number(team));
    team->round++;
    // A worker that has lost its core in the middle of a task can have this one.
    for (Wait wait = {0}; team->helping;)
        if (!keep_waiting(&wait)) nanosleep(&(struct timespec){.tv_nsec = NAP_NANOSECONDS}, NULL);
}

// If the system refuses a thread, the others do its work. Signals are left to the program's own threads.
static void start_workers(Pool *pool) {
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    for (pool->started = 0; pool->started < pool->threads - 1; pool->started++) {
        Worker *worker = &pool->workers[pool->started];
        *worker = (Worker){.number = pool->started, .pool = pool};
        pthread_cond_init(&worker->woken, NULL);
        if (pthread_create(&worker->thread, NULL, work, worker)) break;
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

// At first, and in a forked child, where no other thread is left.
static void start_afresh(Pool *pool) {
    pool->forks = forks;
    pool->sleepers = 0;
    pthread_cond_init(&pool->vacated, NULL);
    for (Team *team = pool->teams; team < pool->teams + pool->threads; team++)
        *team = (Team){.pool = pool, .shares = team->shares, .size = 1};
    start_workers(pool);
}

static void deal_out_workers(Pool *pool) {
    Team *counted[pool->threads];
    int teams = 0;
    bool has_changed = false;
    int64_t long_ago = nanoseconds() - ABSENCE_NANOSECONDS;
    for (Team *team = pool->teams; team < pool->teams + pool->threads; team++) {
        bool counts = team->is_busy || team->left_at > long_ago;
        has_changed |= counts != team->is_counted;
        if ((team->is_counted = counts)) counted[teams++] = team;
    }
    if (!has_changed) return;
    int free_cores = min(pool->threads - teams, pool->started);
    for (int i = 0; i < pool->started; i++) {
        pool->workers[i].team = i < free_cores ? counted[i % teams] : NULL;
        pool->workers[i].rank = 1 + i / teams;
    }
    for (int i = 0; i < teams; i++) counted[i]->size = 1 + free_cores / teams + (i < free_cores % teams);
    count_sleepers(pool);
}

// The one that this thread led last, or else the first that nobody is about to come back to.
static Team *vacant_team(Pool *pool) {
    Team *found = NULL;
    int64_t long_ago = nanoseconds() - ABSENCE_NANOSECONDS;
    for (Team *team = pool->teams; team < pool->teams + pool->threads; team++) {
        if (team->is_busy) continue;
        if (team->left_at && pthread_equal(team->leader, pthread_self())) return team;
        if (!found || (found->left_at > long_ago && team->left_at <= long_ago)) found = team;
    }
    return found;
}

Team *team_enter(Pool *pool) {
    lock_shared();
    if (pool->forks != forks) start_afresh(pool);
    Team *team;
    while (!(team = vacant_team(pool))) pthread_cond_wait(&pool->vacated, &shared);
    team->is_busy = true, team->leader = pthread_self();
    deal_out_workers(pool);
    unlock_shared();
    team->leaders_float_mode = swap_float_mode(OUR_FLOAT_MODE);
    return team;
}

void team_recruit(Team *team) {
    lock_shared();
    deal_out_workers(team->pool);
    unlock_shared();
}

void team_leave(Team *team) {
    swap_float_mode(team->leaders_float_mode);
    lock_shared();
    team->is_busy = false, team->left_at = nanoseconds();
    pthread_cond_broadcast(&team->pool->vacated);
    unlock_shared();
}

int team_number(const Team *team) { return team - team->pool->teams; }

int team_size(const Team *team) { return team->size; }

static void *cleared_lines(size_t bytes) {
    void *memory = aligned_alloc(LINE, bytes);
    return memory ? memset(memory, 0, bytes) : NULL;
}

Pool *pool_new(int threads) {
    Pool *pool = cleared_lines(sizeof *pool);
    Team *teams = cleared_lines(threads * sizeof *teams);
    Worker *workers = cleared_lines(threads * sizeof *workers);
    Share *shares = cleared_lines((size_t)threads * threads * sizeof *shares);
    if (!pool || !teams || !workers || !shares) {
        free(pool), free(teams), free(workers), free(shares);
        return NULL;
    }
    pool->threads = threads, pool->teams = teams, pool->workers = workers;
    for (int i = 0; i < threads; i++) teams[i].shares = shares + (size_t)i * threads;
    lock_shared();
    start_afresh(pool);
    unlock_shared();
    return pool;
}

void pool_free(Pool *pool) {
    if (!pool) return;
    lock_shared();
    bool is_ours = pool->forks == forks;
    for (int i = 0; is_ours && i < pool->threads; i++)
        while (pool->teams[i].is_busy) pthread_cond_wait(&pool->vacated, &shared);
    pool->is_closing = true;
    int running = is_ours ? pool->started : 0;
    for (int i = 0; i < running; i++) pthread_cond_signal(&pool->workers[i].woken);
    unlock_shared();
    for (int i = 0; i < running; i++) pthread_join(pool->workers[i].thread, NULL);
    free(pool->teams[0].shares), free(pool->teams), free(pool->workers), free(pool);
}
