# A pack is as many networks as a vector has lanes. Each of its values is a vector.
#
# Its values are the parameters in their public order, without padding; then the rule's arrays,
# in the same order; and for per-sample learning, each layer's δ.

from libc.stdint cimport int64_t
from libc.string cimport memcpy

from bpcore.batch.optimizers cimport VectorStep
from bpcore.simd.vector cimport LANES, intp, load, madd, real, splat, store, store_first, vec


# What a member may have of its own. The caller gives these as rows of doubles.
cdef struct Settings:
    double rate, momentum, beta2, epsilon, l2, weight_decay


cdef struct Pack:
    vec loss  # of the present block of rows
    vec carry, gain  # of per-sample learning
    vec rate, epsilon, batch_weight  # these and `step` are for batches
    VectorStep step
    real* values
    intp stride  # to the next pack's values, in vectors
    real* gradient  # the summed errors of the batch so far
    # For each input and then each target, a factor and an offset that take it from the shared
    # scaling to the member's own. NULL if they all have that scaling.
    real* rescaling
    const real* weights  # of the block's first row, or NULL
    const Settings* settings
    int64_t* steps
    intp members  # in the last pack there may be idle lanes


# Some rows of the data, with each value repeated in every lane.
cdef struct Rows:
    real* inputs
    real* targets
    intp first, count  # their place in the epoch
    intp weights_stride  # between the rows of a pack's `weights`


cdef inline void copy_into_lanes(
    real* lanes, const real* columns, intp rows, intp stride, intp members
) noexcept nogil:
    """Take a pack's columns from a matrix that has a column for each member."""
    cdef intp row, lane
    for row in range(rows):
        if members == LANES:
            store(lanes + row * LANES, load(columns + row * stride))
        else:
            for lane in range(LANES):  # idle lanes repeat a member, so they hold nothing slow
                lanes[row * LANES + lane] = columns[row * stride + min(lane, members - 1)]


cdef inline vec copy_from_lanes(
    real* columns, const real* lanes, intp rows, intp stride, intp members
) noexcept nogil:
    """Return zero in each lane whose values are all finite, and NaN in the others."""
    cdef vec zeros = splat(0)
    cdef intp row
    for row in range(rows):
        store_first(columns + row * stride, load(lanes + row * LANES), members)
        zeros = madd(load(lanes + row * LANES), splat(0), zeros)
    return zeros


cdef inline void set_lane(vec* vector, intp lane, real value) noexcept nogil:
    memcpy(<real*>vector + lane, &value, sizeof(real))
