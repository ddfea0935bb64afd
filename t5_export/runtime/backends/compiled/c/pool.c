#include "pool.h"

#include <limits.h>
#include <math.h>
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
    // What a further member adds to a round. On a Zen 5 the first adds 700, in which a cache line changes
    // cores about six times. The others' lines travel at once, so this is an estimate.
    MEMBER_NANOSECONDS = 100,
    SMALLEST_LIMIT = 4,  // Of a team's members, since that estimate is rough.
};

// The tasks of a round that one member starts with. The same thread so meets the same weights at every step.
// A worker watches only its own share, so a round costs nothing to those that have none in it.
typedef struct {
    _Alignas(LINE) _Atomic uint64_t range;  // The next index in the low half, and the end in the high.
    atomic_int unfinished;
    // Only whoever has taken a task, and not yet counted it as finished, may read these.
    int members;
    Task *task;
    const void *context;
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
    _Alignas(LINE) Share *shares;  // By rank.
    _Alignas(LINE) atomic_int size;
    atomic_int first_asleep;  // The lowest rank of a member that sleeps.
    int limit;                // Of the members that its work is worth.
    Pool *pool;
    bool is_busy, is_counted;
    pthread_t leader;
    int64_t left_at;
    unsigned leaders_float_mode;
};

struct Pool {
    _Alignas(LINE) int threads;
    int started;
    unsigned forks;
    atomic_bool is_closing;
    bool is_shared;
    Pool *next_shared;
    Team *teams;
    Worker *workers;
    pthread_cond_t vacated;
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

static bool has_task(uint64_t range) { return (uint32_t)range < range >> 32; }

// Returns how many tasks it has run. If any, it notes how many shares their round has.
static int run_share(Share *share, int thread, int *members) {
    int done = 0;
    for (; has_task(atomic_load_explicit(&share->range, memory_order_relaxed)); done++) {
        uint64_t range = atomic_fetch_add_explicit(&share->range, 1, memory_order_acquire);
        if (!has_task(range)) break;
        share->task(share->context, (uint32_t)range, thread);
    }
    if (!done) return 0;
    *members = share->members;
    atomic_fetch_sub_explicit(&share->unfinished, done, memory_order_release);
    return done;
}

// After its own share a worker helps those of lower rank. It looks at few that are empty, and fewer the less
// it had to do. The leader comes from the other side, and looks at all.
static bool help(Team *team, int rank, int thread) {
    int members, looks = run_share(&team->shares[rank], thread, &members);
    if (!looks) return false;
    for (int turn = 1, ignored; turn < members && looks >= 0; turn++) {
        int done = run_share(&team->shares[(rank + members - turn) % members], thread, &ignored);
        looks += done ? done : -1;
    }
    return true;
}

static void note_sleepers(Team *team) {
    int first = INT_MAX;
    for (Worker *worker = team->pool->workers; worker < team->pool->workers + team->pool->started; worker++)
        if (worker->is_asleep && worker->team == team) first = min(first, worker->rank);
    team->first_asleep = first;
}

static void sleep_until_needed(Worker *worker) {
    lock_shared();
    worker->is_asleep = true;
    if (worker->team) note_sleepers(worker->team);
    while (worker->is_asleep && !worker->pool->is_closing) pthread_cond_wait(&worker->woken, &shared);
    unlock_shared();
}

static void *work(void *argument) {
    Worker *worker = argument;
    swap_float_mode(OUR_FLOAT_MODE);
    for (Wait wait = {0}; !worker->pool->is_closing;) {
        Team *team = worker->team;
        if (team && help(team, worker->rank, worker->pool->threads + worker->number)) {
            wait = (Wait){0};
        } else if (!team || !keep_waiting(&wait)) {
            sleep_until_needed(worker);
            wait = (Wait){0};
        }
    }
    return NULL;
}

static void wake_members(Team *team, int members) {
    Pool *pool = team->pool;
    lock_shared();
    for (Worker *worker = pool->workers; worker < pool->workers + pool->started; worker++)
        if (worker->is_asleep && worker->team == team && worker->rank < members) {
            worker->is_asleep = false;
            pthread_cond_signal(&worker->woken);
        }
    note_sleepers(team);
    unlock_shared();
}

void team_run(Team *team, int count, Task *task, const void *context) {
    int members = min(team_size(team), count), ignored;
    if (members <= 1) {
        for (int index = 0; index < count; index++) task(context, index, team_number(team));
        return;
    }
    for (int rank = members - 1; rank >= 0; rank--) {
        Share *share = &team->shares[rank];
        uint64_t first = (uint64_t)count * rank / members, end = (uint64_t)count * (rank + 1) / members;
        share->members = members, share->task = task, share->context = context;
        atomic_store_explicit(&share->unfinished, end - first, memory_order_relaxed);
        atomic_store_explicit(&share->range, end << 32 | first, memory_order_release);
    }
    if (team->first_asleep < members) wake_members(team, members);
    for (int rank = 0; rank < members; rank++) run_share(&team->shares[rank], team_number(team), &ignored);
    // A worker that has lost its core in the middle of a task can have this one.
    Wait wait = {0};
    for (int rank = 0; rank < members; rank++)
        while (atomic_load_explicit(&team->shares[rank].unfinished, memory_order_acquire))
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
    pthread_cond_init(&pool->vacated, NULL);
    for (Team *team = pool->teams; team < pool->teams + pool->threads; team++) {
        *team = (Team){.pool = pool, .shares = team->shares, .size = 1};
        for (int rank = 0; rank < pool->threads; rank++) team->shares[rank].range = 0;
    }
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
    for (int i = 0; i < teams; i++) {
        counted[i]->size = 1 + free_cores / teams + (i < free_cores % teams);
        note_sleepers(counted[i]);
    }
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
    team->is_busy = true, team->leader = pthread_self(), team->limit = INT_MAX;
    deal_out_workers(pool);
    unlock_shared();
    team->leaders_float_mode = swap_float_mode(OUR_FLOAT_MODE);
    return team;
}

// With n members a round takes work / n + n x MEMBER_NANOSECONDS, which is least at this n.
void team_recruit(Team *team, double round_nanoseconds) {
    team->limit = fmax(fmin(sqrt(round_nanoseconds / MEMBER_NANOSECONDS), INT_MAX), SMALLEST_LIMIT);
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

int team_size(const Team *team) { return min(team->size, team->limit); }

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

Pool *pool_shared(Pool *own) {
    static Pool *first;
    lock_shared();
    Pool *pool = first;
    while (pool && pool->threads != own->threads) pool = pool->next_shared;
    if (!pool) own->is_shared = true, own->next_shared = first, pool = first = own;
    unlock_shared();
    pool_free(own);
    return pool;
}

void pool_free(Pool *pool) {
    if (!pool || pool->is_shared) return;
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
