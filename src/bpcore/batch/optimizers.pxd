# The optimisers. Each is a formula for one vector of parameters, and a row in the table below.
#
# A formula is given the weights w and their gradient g. It updates its own state, and returns
# the new weights.

from libc.math cimport pow, sqrt
from libc.stdint cimport int64_t, uint32_t

from bpcore.linalg.matrix cimport Matrix
from bpcore.model.table cimport Selector, by_name, by_number, selects
from bpcore.simd.vector cimport (
    LANES, LINE, REAL_TINY, at_least, at_most, by_sign, inlined, intp, last_vector, load, madd,
    masked, outlined, prefetch, quotient, real, splat, square_root, store, tail_mask, vec,
    where_less,
)


cdef struct Optimizer:
    int row  # in the table
    int state_arrays  # each is laid out like the parameters


cdef struct Rule:
    Optimizer optimizer
    intp batch_size
    double rate, momentum, beta2, epsilon, l2, weight_decay, dropout
    double clip_norm  # infinite for none
    double input_l1
    uint32_t seed
    bint rate_in_velocity  # the velocity sums rate × g, and not g
    bint uncorrected_epsilon  # epsilon is added before Adam's bias correction
    bint l2_over_weight  # l2 is divided by each batch's total weight
    bint reports_batches


# One step's coefficients, before they are rounded. g = scale × summed errors + l2 × w.
cdef struct Coefficients:
    double scale, l2, rate, epsilon


cdef struct OptimizerStep:
    Optimizer optimizer
    real scale, l2, rate, epsilon
    real momentum, beta2, one_minus_momentum, one_minus_beta2
    real shrink  # what weight decay leaves of a weight
    real l1_step  # how far each weight then moves towards zero
    real* parameters
    real* first  # the velocity, Adam's mean, or RPROP's previous gradient
    real* second  # Adam's mean square, or RPROP's step sizes


# The same step for the blocks that L2 and weight decay apply to, for the others, and for the
# first layer's weights, which L1 applies to as well.
cdef struct OptimizerSteps:
    OptimizerStep with_decay, without_decay, with_l1


# A step as the formulas see it. Its lanes are all alike, unless each holds another network.
cdef struct VectorStep:
    vec scale, l2, rate, epsilon
    vec momentum, beta2, one_minus_momentum, one_minus_beta2
    vec shrink
    real* parameters
    real* first
    real* second


ctypedef vec (*UpdateFormula)(const VectorStep* s, intp at, vec w, vec g) noexcept nogil
ctypedef void (*Adjustment)(Coefficients* c, const Rule* rule, int64_t time) noexcept nogil


# What a row of the table is asked to do: describe itself, if `described` is not NULL; or adjust
# the coefficients, if those are not; or else move a block of parameters.
cdef struct OptimizerRequest:
    Optimizer* described
    Coefficients* coefficients
    const Rule* rule
    int64_t time
    const VectorStep* step
    const Matrix* errors
    intp at, stride


cdef inline inlined optimizer_table(Selector* s, const OptimizerRequest* r) noexcept nogil:
    # The formula, what adjusts each step's coefficients, and the number of arrays of state.
    if selects(s, "descent"):
        optimizer_row(r, gradient_descent, NULL, 0)
    elif selects(s, "momentum"):
        optimizer_row(r, classical_momentum, adjust_for_velocity, 1)
    elif selects(s, "nesterov"):
        optimizer_row(r, nesterov_momentum, adjust_for_velocity, 1)
    elif selects(s, "adam"):
        optimizer_row(r, adam, correct_adam_bias, 2)
    elif selects(s, "rprop"):
        optimizer_row(r, rprop, NULL, 2)


cdef inline vec gradient_descent(const VectorStep* s, intp _at, vec w, vec g) noexcept nogil:
    return madd(-s.rate, g, w)


cdef inline vec classical_momentum(const VectorStep* s, intp at, vec w, vec g) noexcept nogil:
    cdef vec velocity = madd(s.momentum, load(s.first + at), g)
    store(s.first + at, velocity)
    return madd(-s.rate, velocity, w)


cdef inline vec nesterov_momentum(const VectorStep* s, intp at, vec w, vec g) noexcept nogil:
    cdef vec velocity = madd(s.momentum, load(s.first + at), g)
    store(s.first + at, velocity)
    return madd(-s.rate, madd(s.momentum, velocity, g), w)


cdef inline void adjust_for_velocity(
    Coefficients* c, const Rule* rule, int64_t _time
) noexcept nogil:
    if rule.rate_in_velocity:
        c.scale, c.l2, c.rate = c.scale * c.rate, c.l2 * c.rate, 1


cdef inline vec adam(const VectorStep* s, intp at, vec w, vec g) noexcept nogil:
    cdef vec mean = madd(s.momentum, load(s.first + at), s.one_minus_momentum * g)
    cdef vec square = madd(s.beta2, load(s.second + at), s.one_minus_beta2 * g * g)
    store(s.first + at, mean)
    store(s.second + at, square)
    cdef vec direction = quotient(mean, square_root(square) + s.epsilon)
    return madd(-s.rate, direction, s.shrink * w)


cdef inline void correct_adam_bias(Coefficients* c, const Rule* rule, int64_t time) noexcept nogil:
    cdef double correction = sqrt(1 - pow(rule.beta2, <double>time))
    c.rate *= correction / (1 - pow(rule.momentum, <double>time))
    if not rule.uncorrected_epsilon:
        c.epsilon *= correction


cdef inline vec rprop(const VectorStep* s, intp at, vec w, vec g) noexcept nogil:
    """iRprop−."""
    cdef vec agreement = by_sign(g, load(s.first + at), -load(s.first + at))
    cdef vec size = load(s.second + at)
    size = where_less(splat(0), agreement, splat(1.2) * size, size)
    size = where_less(agreement, splat(0), splat(0.5) * size, size)
    size = at_most(at_least(size, splat(1e-6)), splat(50))
    g = where_less(agreement, splat(0), splat(0), g)
    store(s.first + at, g)
    store(s.second + at, size)
    return w - by_sign(g, size, -size)


cdef inline inlined optimizer_row(
    const OptimizerRequest* request, UpdateFormula formula, Adjustment adjust, int state_arrays
) noexcept nogil:
    if request.described != NULL:
        request.described.state_arrays = state_arrays
    elif request.coefficients == NULL:
        move_block(formula, request.step[0], request.errors[0], request.at, request.stride)
    elif adjust != NULL:
        adjust(request.coefficients, request.rule, request.time)


cdef inline inlined move_vector(
    UpdateFormula formula, const VectorStep* s, intp at, vec errors
) noexcept nogil:
    cdef vec w = load(s.parameters + at)
    store(s.parameters + at, formula(s, at, w, madd(s.scale, errors, s.l2 * w)))


cdef inline inlined move_block(
    UpdateFormula formula, VectorStep step, Matrix errors, intp at, intp stride
) noexcept nogil:
    cdef intp row, i, last = last_vector(errors.columns)
    cdef vec mask = tail_mask(errors.columns)
    cdef const real* values
    for row in range(errors.rows):
        values = errors.values + row * errors.stride
        for i from 0 <= i < last by LANES:
            move_vector(formula, &step, at + i, load(values + i))
        move_vector(formula, &step, at + last, masked(load(values + last), mask))
        at += stride


cdef inline bint find_optimizer(const char* name, Optimizer* optimizer) noexcept nogil:
    """Fill in the row and the properties; False if there is no such optimiser."""
    cdef Selector selector = by_name(name)
    cdef OptimizerRequest request = OptimizerRequest(optimizer, NULL, NULL, 0, NULL, NULL, 0, 0)
    optimizer_table(&selector, &request)
    optimizer.row = selector.wanted
    return optimizer.row != 0


cdef inline OptimizerSteps open_steps(
    const Rule* rule, real* parameters, real* state, intp array_size
) noexcept nogil:
    """Set what all the steps of a rule have in common."""
    cdef OptimizerStep step
    step.optimizer = rule.optimizer
    step.scale = step.l2 = step.rate = step.epsilon = 0
    step.momentum, step.one_minus_momentum = <real>rule.momentum, <real>(1 - rule.momentum)
    step.beta2, step.one_minus_beta2 = <real>rule.beta2, <real>(1 - rule.beta2)
    step.shrink, step.l1_step = 1, 0
    step.parameters, step.first, step.second = parameters, state, state + array_size
    cdef OptimizerSteps steps = OptimizerSteps(step, step, step)
    steps.with_decay.shrink = <real>(1 - rule.rate * rule.weight_decay)
    return steps


cdef inline void prepare_steps(
    OptimizerSteps* steps, const Rule* rule, int64_t time, double scale, double l2
) noexcept nogil:
    """Set the numbers of step `time`, counted from 1."""
    cdef Selector selector = by_number(rule.optimizer.row)
    cdef Coefficients c = Coefficients(scale, l2, rule.rate, rule.epsilon)
    cdef OptimizerRequest request = OptimizerRequest(NULL, &c, rule, time, NULL, NULL, 0, 0)
    optimizer_table(&selector, &request)
    steps.with_decay.l2 = <real>c.l2
    steps.with_decay.scale = steps.without_decay.scale = <real>c.scale
    steps.with_decay.rate = steps.without_decay.rate = <real>c.rate
    steps.with_decay.epsilon = steps.without_decay.epsilon = max(<real>c.epsilon, REAL_TINY)
    steps.with_l1 = steps.with_decay
    steps.with_l1.l1_step = <real>(rule.rate * rule.input_l1)


cdef inline inlined apply_vector_step(
    Optimizer optimizer, const VectorStep* step, const Matrix* errors, intp at, intp stride
) noexcept nogil:
    cdef Selector selector = by_number(optimizer.row)
    cdef OptimizerRequest request = OptimizerRequest(NULL, NULL, NULL, 0, step, errors, at, stride)
    optimizer_table(&selector, &request)


cdef inline outlined apply_step(
    const OptimizerStep* step, const Matrix* errors, intp at, intp stride
) noexcept nogil:
    """Move the parameters that start `at`, and whose rows are `stride` apart."""
    cdef VectorStep vectors = VectorStep(
        splat(step.scale), splat(step.l2), splat(step.rate), splat(step.epsilon),
        splat(step.momentum), splat(step.beta2), splat(step.one_minus_momentum),
        splat(step.one_minus_beta2), splat(step.shrink), step.parameters, step.first, step.second,
    )
    apply_vector_step(step.optimizer, &vectors, errors, at, stride)
    if step.l1_step:
        soft_threshold(
            Matrix(step.parameters + at, errors.rows, errors.columns, stride), step.l1_step
        )


cdef inline void soft_threshold(Matrix weights, real distance) noexcept nogil:
    """Move each weight towards zero, and stop there."""
    cdef vec w, limit = splat(distance)
    cdef intp row, i
    for row in range(weights.rows):
        for i from row * weights.stride <= i < row * weights.stride + weights.columns by LANES:
            w = load(weights.values + i)
            store(weights.values + i, w - at_most(at_least(w, -limit), limit))


cdef inline inlined prefetch_step(
    const OptimizerStep* step, intp rows, intp columns, intp at, intp stride
) noexcept nogil:
    """Ask for what `apply_step` will touch, so that it arrives during the product."""
    cdef int arrays = step.optimizer.state_arrays
    cdef intp row, i
    for row in range(rows):
        for i from at + row * stride <= i < at + row * stride + columns by LINE:
            prefetch(step.parameters + i)
            if arrays > 0:
                prefetch(step.first + i)
            if arrays > 1:
                prefetch(step.second + i)
