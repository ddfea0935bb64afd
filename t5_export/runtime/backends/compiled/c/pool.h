// Threads. Each caller leads a team, and the pool's workers are dealt out among the teams that are busy.
// So a lone caller has every core, and as many callers as cores have one each.
#pragma once
#include "common.h"

typedef struct Pool Pool;
typedef struct Team Team;

// `thread` is below 2 x the pool's threads, and no two tasks that run at once have the same.
typedef void Task(const void *context, int index, int thread);

Pool *pool_new(int threads);
// Trades an idle pool for the one of its size that models share, which lasts as long as the process.
Pool *pool_shared(Pool *own);
// Waits for the teams that are busy. It leaves a shared pool alone.
void pool_free(Pool *pool);

// Waits while there are as many callers as threads.
Team *team_enter(Pool *pool);
void team_leave(Team *team);
// Takes on the workers that other teams have given up since, and rests those that its rounds are too short
// for, given what one thread would take for one. Call it between steps.
void team_recruit(Team *team, double round_nanoseconds);
// Below the pool's threads.
int team_number(const Team *team);
// The threads that a round would have now.
int team_size(const Team *team);
// Runs the task for each index below `count`. The leader works too, and never waits for a worker to start.
void team_run(Team *team, int count, Task *task, const void *context);

// Of a clock that never goes back.
int64_t nanoseconds(void);

// One lock guards all that callers share. It is held only briefly, and never across a fork.
void lock_shared(void);
void unlock_shared(void);
