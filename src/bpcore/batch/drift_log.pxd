# What the steps of gradient descent have done to inputs that were zero, from any step until now.
#
# Steps may differ, since scikit-learn divides L2 by each batch's weight. The log keeps the drift
# from each step to the end of its block, and from each block's end until now. A step then
# updates a few hundred small maps, and any input's drift is the product of two.

from bpcore.batch.optimizers cimport OptimizerStep, apply_step
from bpcore.linalg.matrix cimport Matrix
from bpcore.model.drift cimport Deferred, Drift, followed_by, no_drift
from bpcore.model.sparse_layer cimport Reach, SparseLayer, reached
from bpcore.runtime.arena cimport Arena, reserve
from bpcore.simd.vector cimport (
    LANES, LINE, first_lane, intp, load, madd, outlined, real, splat, sum_lanes, vec,
)

cdef enum:
    BLOCK_STEPS = 128
    LOGGED_STEPS = BLOCK_STEPS * 512


cdef struct DriftLog:
    Drift* within  # for each step
    Drift* after  # for each block


# Sums of w², w v and v², from which the L2 penalty follows without a pass over the weights.
cdef struct SquareSums:
    double ww, wv, vv


cdef inline int open_drift_log(DriftLog* log, Arena* arena) except -1 nogil:
    log.within = <Drift*>reserve(arena, (LOGGED_STEPS + 1) * sizeof(Drift))
    log.after = <Drift*>reserve(arena, (LOGGED_STEPS // BLOCK_STEPS + 1) * sizeof(Drift))
    log.within[0] = log.after[0] = no_drift()
    return 0


cdef inline outlined log_step(const DriftLog* log, intp number, Drift drift) noexcept nogil:
    """Add a step, counted from 0."""
    cdef intp i, block = number // BLOCK_STEPS
    for i in range(block * BLOCK_STEPS, number + 1):
        log.within[i] = followed_by(log.within[i], drift)
    for i in range(block):
        log.after[i] = followed_by(log.after[i], drift)
    log.within[number + 1] = log.after[(number + 1) // BLOCK_STEPS] = no_drift()


cdef inline Drift drift_since(const DriftLog* log, intp number) noexcept nogil:
    return followed_by(log.within[number], log.after[number // BLOCK_STEPS])


cdef inline Drift drift_in_step(const OptimizerStep* step) noexcept nogil:
    """Find a linear optimiser's map by trying it: on a velocity of 1, and on a gradient of 1."""
    cdef real[LINE + 1] w, v, g
    cdef OptimizerStep trial = step[0]
    cdef Matrix errors = Matrix(&g[0], 1, 2, 0)
    cdef intp i
    for i in range(LINE + 1):
        w[i], v[i], g[i] = 0, i == 0, i == 1
    trial.parameters, trial.first = &w[0], &v[0]
    trial.scale, trial.l2, trial.l1_step = 1, 0, 0
    apply_step(&trial, &errors, 0, 0)
    return Drift(1 + <double>step.l2 * w[1], w[0], <double>step.l2 * v[1], v[0])


cdef inline SquareSums drifted(SquareSums m, Drift d) noexcept nogil:
    return SquareSums(
        d.ww * d.ww * m.ww + 2 * d.ww * d.wv * m.wv + d.wv * d.wv * m.vv,
        d.ww * d.vw * m.ww + (d.ww * d.vv + d.wv * d.vw) * m.wv + d.wv * d.vv * m.vv,
        d.vw * d.vw * m.ww + 2 * d.vw * d.vv * m.wv + d.vv * d.vv * m.vv,
    )


cdef inline outlined add_square_sums(
    SquareSums* total, const Deferred* d, Reach inputs, double sign
) noexcept nogil:
    cdef const SparseLayer* s = d.layer
    cdef const real* weights = s.weights.values
    cdef const real* velocity = weights if d.velocity == NULL else d.velocity  # it has no effect
    cdef intp i, j, at
    cdef vec w, v, ww, wv, vv
    cdef SquareSums m = SquareSums(0, 0, 0)
    for i in range(inputs.count):
        at = reached(inputs, i) * s.input_step
        if s.layer.by_neuron:
            for j from at <= j < at + s.layer.sums * s.sum_step by s.sum_step:
                m.ww += <double>weights[j] * weights[j]
                m.wv += <double>weights[j] * velocity[j]
                m.vv += <double>velocity[j] * velocity[j]
            continue
        ww = wv = vv = splat(0)
        for j from at <= j < at + s.layer.sums by LANES:
            w, v = load(weights + j), load(velocity + j)
            ww, wv, vv = madd(w, w, ww), madd(w, v, wv), madd(v, v, vv)
        m.ww += first_lane(sum_lanes(ww))
        m.wv += first_lane(sum_lanes(wv))
        m.vv += first_lane(sum_lanes(vv))
    total.ww += sign * m.ww
    total.wv += sign * m.wv
    total.vv += sign * m.vv
