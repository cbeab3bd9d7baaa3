# Putting off the steps of inputs that are zero.
#
# Under momentum or L2 such an input's weights w and velocity v still move, but by a linear map.
# Any number of those steps make one map, which is applied when the weights are next needed.

from libc.string cimport memset

from bpcore.model.sparse_layer cimport (
    Reach, SparseLayer, add_zeros_times, allocate_shift, reached, weigh_zeros,
)
from bpcore.runtime.arena cimport Arena, reserve
from bpcore.simd.vector cimport LANES, intp, load, madd, outlined, real, splat, store, vec


# w becomes ww w + wv v, and v becomes vw w + vv v.
cdef struct Drift:
    double ww, wv, vw, vv


cdef struct Deferred:
    SparseLayer* layer
    Reach reach
    real* velocity  # laid out like the weights; or NULL
    real* shift_velocity  # that of q and a
    intp now  # how many steps there have been
    intp* steps_taken  # how many of them each input in reach has had


cdef inline Drift no_drift() noexcept nogil:
    return Drift(1, 0, 0, 1)


cdef inline Drift followed_by(Drift a, Drift b) noexcept nogil:
    return Drift(
        b.ww * a.ww + b.wv * a.vw, b.ww * a.wv + b.wv * a.vv,
        b.vw * a.ww + b.vv * a.vw, b.vw * a.wv + b.vv * a.vv,
    )


cdef inline int open_deferred(
    Deferred* d, Arena* arena, SparseLayer* s, Reach reach, real* velocities
) except -1 nogil:
    """`velocities` is laid out like the parameters, or NULL."""
    cdef intp i
    d[0] = Deferred(s, reach, NULL, NULL, 0, NULL)
    d.steps_taken = <intp*>reserve(arena, s.layer.inputs * sizeof(intp))
    for i in range(reach.count):
        d.steps_taken[reached(reach, i)] = 0
    if velocities != NULL:
        d.velocity = velocities + s.layer.weights.at
    if s.shift.values != NULL:
        d.shift_velocity = allocate_shift(s, arena)
        if velocities != NULL:
            weigh_zeros(s, d.velocity, d.shift_velocity)
    return 0


cdef inline intp steps_taken_by(const Deferred* d, intp input) noexcept nogil:
    """It is bounded, because an index that changed during the call may be out of reach."""
    return min(<size_t>d.steps_taken[input], <size_t>d.now)


cdef inline outlined apply_drift(const Deferred* d, intp input, const Drift* drift) noexcept nogil:
    cdef const SparseLayer* s = d.layer
    cdef intp i, at = input * s.input_step, count = s.layer.sums
    cdef real* weights = s.weights.values + at
    # The change in w is what gets rounded, since ww may be very near to 1.
    cdef real ww = <real>(drift.ww - 1), wv = <real>drift.wv
    cdef real vw = <real>drift.vw, vv = <real>drift.vv, weight
    cdef vec w, v
    if d.velocity == NULL:
        for i in range(count if ww else 0):
            weights[i * s.sum_step] += ww * weights[i * s.sum_step]
        return
    cdef real* velocity = d.velocity + at
    if s.layer.by_neuron:
        for i from 0 <= i < count * s.sum_step by s.sum_step:
            weight = weights[i]
            weights[i] += ww * weight + wv * velocity[i]
            velocity[i] = vw * weight + vv * velocity[i]
    else:
        for i from 0 <= i < count by LANES:
            w, v = load(weights + i), load(velocity + i)
            store(weights + i, w + madd(splat(ww), w, splat(wv) * v))
            store(velocity + i, madd(splat(vw), w, splat(vv) * v))


cdef inline void fold_in_shift(const Deferred* d) noexcept nogil:
    """Turn U into W, once every input is up to date."""
    cdef const SparseLayer* s = d.layer
    if s.shift.values == NULL:
        return
    add_zeros_times(s, s.weights.values, s.shift.values + s.shift.stride, 0, s.weights.rows)
    if d.velocity != NULL:
        add_zeros_times(s, d.velocity, d.shift_velocity + s.shift.stride, 0, s.weights.rows)


cdef inline void stop_input(const Deferred* d, intp input) noexcept nogil:
    """Set an input's velocity to zero."""
    cdef const SparseLayer* s = d.layer
    cdef intp i
    if s.layer.by_neuron:
        for i in range(s.layer.sums):
            d.velocity[input + i * s.sum_step] = 0
    else:
        memset(d.velocity + input * s.input_step, 0, s.layer.sums * sizeof(real))
