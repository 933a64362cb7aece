/* The functions of tq_math.h and tq_fixed.h for RVV 1.0, within Zve64d. Each gives the bits of the
 * scalar one, and its fault for the first lane that has one. The compiler reads these prototypes,
 * and leaves a loop scalar if it calls a function that has none. For `R tq_NAME(A a, B b)`:
 *
 *   vR tq_NAME_v(vA a, vB b, size_t vl)                lane by lane
 *   vR tq_NAME_vx(vA a, B b, size_t vl)                the same, with one b for all lanes
 *   R tq_NAME_fold(R total, vB b, size_t vl)           total = tq_NAME(total, b), lanes in order
 *   R tq_NAME_fold_vx(R total, vB b, C c, size_t vl)   the same, with one c for all lanes
 *
 * Every vector has SEW / LMUL = 16, and vl is at least 1. Lanes from vl on may hold anything.
 *
 * No conversion rounds toward zero: that compiles to vfcvt.rtz, on which QEMU 7.2 aborts. */
#ifndef TQ_VECTOR_H
#define TQ_VECTOR_H

#ifdef TQ_VLEN
#include "tq_vector/activation.h"
#include "tq_vector/attention.h"
#include "tq_vector/bits.h"
#include "tq_vector/exact.h"
#include "tq_vector/exponential.h"
#include "tq_vector/fixed.h"
#include "tq_vector/integer.h"
#include "tq_vector/rows.h"

/* Takes a reduction's lanes on to the next strip. Those from vl on keep what they had. */
#define TQ_CARRY(partial, next, vl) ((partial) = __riscv_vmv_v_tu(partial, next, vl))
#endif

#endif
