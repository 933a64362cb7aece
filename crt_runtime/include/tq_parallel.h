/* The harts behind TVMBackendParallelLaunch. */
#ifndef TQ_PARALLEL_H
#define TQ_PARALLEL_H

#include <stdbool.h>
#include <stdint.h>

/* Makes the lead run every task, so that the same instructions run each time. */
void tq_work_alone(bool is_alone);

/* The lead lets the other harts go, which wait in tq_work, and returns when each is ready. */
void tq_gather_harts(void);
_Noreturn void tq_work(uint32_t hart);

/* Accounts for the harts' time by `clock`, or stops doing so if it is null. */
void tq_time_harts(uint64_t (*clock)(void));

/* How long a hart was busy in the `elapsed` time since this was last asked. */
uint64_t tq_take_busy_time(uint32_t hart, uint64_t elapsed);

#endif
