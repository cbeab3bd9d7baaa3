# The batch rules. Each moves a block of parameters, given the batch's summed errors for them.

from libc.math cimport pow, sqrt
from libc.stdint cimport int64_t, uint32_t

from bpcore.losses cimport by_sign
from bpcore.rows cimport Matrix
from bpcore.vector cimport (
    LANES, LINE, REAL_TINY, at_least, at_most, inlined, intp, keep, last_vector, load, madd,
    outlined, prefetch, quotient, real, root, splat, store, tail_mask, vec, where_less,
)


cdef enum Optimizer:
    DESCENT, MOMENTUM, NESTEROV, ADAM, RPROP


cdef struct Rule:
    Optimizer optimizer
    intp batch_size
    double rate, momentum, beta2, epsilon, l2, weight_decay, dropout
    uint32_t seed
    bint scikit_learn


# One step of a rule. The gradient is scale × summed errors + l2 × weight.
cdef struct Step:
    Optimizer optimizer
    real scale, l2
    real rate, momentum, beta2, epsilon
    real new_share, new_square_share  # 1 − beta1 and 1 − beta2
    real shrink  # what weight decay leaves of a weight
    real* parameters
    real* first  # the velocity, Adam's mean, or RPROP's previous gradient
    real* second  # Adam's mean square, or RPROP's step sizes


cdef inline int arrays_remembered(Optimizer optimizer) noexcept nogil:
    return 0 if optimizer == DESCENT else 1 if optimizer <= NESTEROV else 2


cdef inline void schedule(Step* step, const Rule* rule, int64_t time, double weight) noexcept nogil:
    """Set the numbers of step `time`, counted from 1, for a batch of this total weight."""
    cdef double scale = -1 / weight, rate = rule.rate, correction
    cdef double l2 = rule.l2 / weight if rule.scikit_learn else rule.l2
    if rule.optimizer == ADAM:
        correction = sqrt(1 - pow(rule.beta2, <double>time))
        rate *= correction / (1 - pow(rule.momentum, <double>time))
        step.epsilon = <real>(rule.epsilon * (1 if rule.scikit_learn else correction))
        step.epsilon = max(step.epsilon, REAL_TINY)
    elif rule.scikit_learn:  # the rate goes into the velocity
        scale, l2, rate = scale * rate, l2 * rate, 1
    step.optimizer = rule.optimizer
    step.scale, step.l2, step.rate = <real>scale, <real>l2, <real>rate
    step.momentum, step.new_share = <real>rule.momentum, <real>(1 - rule.momentum)
    step.beta2, step.new_square_share = <real>rule.beta2, <real>(1 - rule.beta2)
    step.shrink = <real>(1 - rule.rate * rule.weight_decay)


cdef inline Step unpenalized(const Step* step) noexcept nogil:
    """The same step for thresholds and slopes."""
    cdef Step spared = step[0]
    spared.l2, spared.shrink = 0, 1
    return spared


cdef inline inlined move(Optimizer optimizer, const Step* s, intp at, vec errors) noexcept nogil:
    cdef vec w = load(s.parameters + at), first, second, scale, agreement
    cdef vec g = madd(splat(s.scale), errors, splat(s.l2) * w)
    if optimizer == DESCENT:
        w = madd(splat(-s.rate), g, w)
    elif optimizer == MOMENTUM or optimizer == NESTEROV:
        first = madd(splat(s.momentum), load(s.first + at), g)
        store(s.first + at, first)
        if optimizer == NESTEROV:
            first = madd(splat(s.momentum), first, g)
        w = madd(splat(-s.rate), first, w)
    elif optimizer == ADAM:
        first = madd(splat(s.momentum), load(s.first + at), splat(s.new_share) * g)
        second = madd(splat(s.beta2), load(s.second + at), splat(s.new_square_share) * g * g)
        store(s.first + at, first)
        store(s.second + at, second)
        scale = root(second) + splat(s.epsilon)
        w = madd(splat(-s.rate), quotient(first, scale), splat(s.shrink) * w)
    else:
        agreement = by_sign(g, load(s.first + at), -load(s.first + at))
        second = load(s.second + at)
        second = where_less(splat(0), agreement, splat(1.2) * second, second)
        second = where_less(agreement, splat(0), splat(0.5) * second, second)
        second = at_most(at_least(second, splat(1e-6)), splat(50))
        first = where_less(agreement, splat(0), splat(0), g)
        store(s.first + at, first)
        store(s.second + at, second)
        w = w - by_sign(first, second, -second)
    store(s.parameters + at, w)


cdef inline inlined move_block(
    Optimizer optimizer, Step step, Matrix errors, intp at, intp stride
) noexcept nogil:
    cdef intp row, i, last = last_vector(errors.columns)
    cdef vec mask = tail_mask(errors.columns)
    cdef const real* values
    for row in range(errors.rows):
        values = errors.values + row * errors.stride
        for i from 0 <= i < last by LANES:
            move(optimizer, &step, at + i, load(values + i))
        move(optimizer, &step, at + last, keep(load(values + last), mask))
        at += stride


cdef inline outlined take_step(
    const Step* step, const Matrix* errors, intp at, intp stride
) noexcept nogil:
    """Move the block of parameters that starts `at`, and whose rows are `stride` apart."""
    if step.optimizer == DESCENT:
        move_block(DESCENT, step[0], errors[0], at, stride)
    elif step.optimizer == MOMENTUM:
        move_block(MOMENTUM, step[0], errors[0], at, stride)
    elif step.optimizer == NESTEROV:
        move_block(NESTEROV, step[0], errors[0], at, stride)
    elif step.optimizer == ADAM:
        move_block(ADAM, step[0], errors[0], at, stride)
    else:
        move_block(RPROP, step[0], errors[0], at, stride)


cdef inline inlined prefetch_step(
    const Step* step, intp rows, intp columns, intp at, intp stride
) noexcept nogil:
    """Ask for what `take_step` will touch, so that it arrives during the product."""
    cdef int arrays = arrays_remembered(step.optimizer)
    cdef intp row, i
    for row in range(rows):
        for i from at + row * stride <= i < at + row * stride + columns by LINE:
            prefetch(step.parameters + i)
            if arrays > 0:
                prefetch(step.first + i)
            if arrays > 1:
                prefetch(step.second + i)
