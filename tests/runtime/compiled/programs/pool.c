// More callers than threads come and go, and each checks that every task ran once. For the thread sanitizer.
#include "pool.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { THREADS = 9, CALLERS = 11, CALLS = 60, ROUNDS = 20, MOST_TASKS = 50 };

static Pool *pool;
// Written without atomics, so the sanitizer reports two tasks that share a thread's number.
static long tasks_of_thread[2 * THREADS];

static void count_task(const void *context, int index, int thread) {
    for (volatile int i = 0; i < 2000; i++) {
    }
    ((int *)context)[index]++, tasks_of_thread[thread]++;
}

static void *call(void *argument) {
    unsigned seed = (uintptr_t)argument;
    for (int number = 0; number < CALLS; number++) {
        Team *team = team_enter(pool);
        for (int round = 0; round < ROUNDS; round++) {
            int runs[MOST_TASKS] = {0}, count = rand_r(&seed) % MOST_TASKS;
            team_run(team, count, count_task, runs);
            for (int i = 0; i < MOST_TASKS; i++)
                if (runs[i] != (i < count)) abort();
            team_recruit(team, rand_r(&seed) % 10000);
        }
        team_leave(team);
        if (rand_r(&seed) % 4 == 0)
            usleep(5000);  // Long enough for workers to sleep, and to be dealt out anew.
    }
    return NULL;
}

int main(void) {
    pool = pool_new(THREADS);
    for (int count = 1; count <= CALLERS; count += count < 3 ? 1 : 8) {
        pthread_t callers[CALLERS];
        for (int i = 0; i < count; i++) pthread_create(&callers[i], NULL, call, (void *)(uintptr_t)i);
        for (int i = 0; i < count; i++) pthread_join(callers[i], NULL);
    }
    pool_free(pool);
    long of_workers = 0;
    for (int thread = THREADS; thread < 2 * THREADS; thread++) of_workers += tasks_of_thread[thread];
    puts(of_workers ? "workers helped" : "the callers did it all");
}
