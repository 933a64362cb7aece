/* The scalar functions that kernels call. They need no libm, and give the same bits on any target.
 *
 * An emulator takes 30 times longer over a float instruction than over an integer one, and longer
 * still over a call. So what a transformer does for every element is inlined integer work, and the
 * rest is computed in double, which is both exact enough and cheaper there than float. */
#ifndef TQ_MATH_H
#define TQ_MATH_H

#include "tq_math/activation.h"
#include "tq_math/arcs.h"
#include "tq_math/attention.h"
#include "tq_math/bits.h"
#include "tq_math/exact.h"
#include "tq_math/exponential.h"
#include "tq_math/hyperbolic.h"
#include "tq_math/integer.h"
#include "tq_math/logarithm.h"
#include "tq_math/rows.h"
#include "tq_math/trigonometry.h"

#endif
