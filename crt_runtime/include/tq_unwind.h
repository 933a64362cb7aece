/* How a fault leaves its kernel. A kernel pays nothing for it until it fails. */
#ifndef TQ_UNWIND_H
#define TQ_UNWIND_H

#include "tq_model.h"

typedef void (*tq_body)(struct tq_scope *scope, const void *argument, int64_t number);

/* Calls `body`, and returns when it does or when it calls tq_unwind with the same scope. */
void tq_try(struct tq_scope *scope, const void *argument, int64_t number, tq_body body);
_Noreturn void tq_unwind(struct tq_scope *scope);

#endif
