# The normalising step of LayerNorm: u = gain n + shift, where n = (z − mean) / deviation.
#
# The backward pass measures each row again, which spares every buffer a place for the moments.

from bpcore.model.activation_rows cimport Activation
from bpcore.model.signals cimport Signals, store_within
from bpcore.simd.vector cimport (
    LANES, REAL_MAX, by_real, first_lane, first_lanes, inlined, intp, last_vector, load, madd,
    masked, padded, real, splat, square_root, sum_lanes, tail_mask, vec,
)

# Its own vectors.
cdef enum:
    GAINS, SHIFTS


# Of the values z × scale − origin. Measured from its first value, a constant row is exactly zero.
cdef struct Moments:
    vec scale, origin
    vec mean, variance, inverse_deviation


cdef inline vec centred(vec z, const Moments* m) noexcept nogil:
    return madd(z, m.scale, -m.origin) - m.mean


cdef inline inlined measure(Moments* m, const real* z, intp width, real scale) noexcept nogil:
    cdef intp i, last = last_vector(width)
    cdef vec share = splat(<real>1 / width), distance
    m.scale, m.origin, m.mean = splat(scale), splat(scale * z[0]), splat(0)
    cdef vec total = masked(centred(load(z + last), m), tail_mask(width))
    for i from 0 <= i < last by LANES:
        total = total + centred(load(z + i), m)
    m.mean = sum_lanes(total) * share
    distance = masked(centred(load(z + last), m), tail_mask(width))
    total = distance * distance
    for i from 0 <= i < last by LANES:
        distance = centred(load(z + i), m)
        total = madd(distance, distance, total)
    m.variance = sum_lanes(total) * share


cdef inline inlined measure_row(Moments* m, const Activation* f, const real* z) noexcept nogil:
    measure(m, z, f.neurons, 1)
    if not first_lane(m.variance) <= REAL_MAX:  # the squares of huge sums overflow
        measure(m, z, f.neurons, by_real(2.0 ** -80, 2.0 ** -600))
    cdef vec epsilon = splat(f.parameter) * m.scale * m.scale
    m.inverse_deviation = splat(1) / square_root(m.variance + epsilon)


cdef inline void normalize(const Activation* f, const Signals* s, real* u) noexcept nogil:
    cdef const real* gains = f.vectors[<int>GAINS]
    cdef const real* shifts = f.vectors[<int>SHIFTS]
    cdef const real* z = s.sums
    cdef intp row, i, width = f.neurons, stride = s.stride, size = s.rows * s.stride
    cdef Moments m
    cdef vec n
    for row from 0 <= row < size by stride:
        measure_row(&m, f, z + row)
        for i from 0 <= i < width by LANES:
            n = centred(load(z + row + i), &m) * m.inverse_deviation
            store_within(u, row + i, padded(size), madd(n, load(gains + i), load(shifts + i)))


cdef inline void normalize_backward(const Activation* f, Signals s) noexcept nogil:
    """The errors of u are those of the shifts. With e = gain × those errors,
    δ = (e − mean(e) − n mean(e n)) / deviation."""
    cdef const real* gains = f.vectors[<int>GAINS]
    cdef const real* errors = s.vector_errors[f.first_vector + SHIFTS]
    cdef real* gain_errors = s.vector_errors[f.first_vector + GAINS]
    cdef intp row, i, width = f.neurons, last = last_vector(width), end = padded(s.rows * s.stride)
    cdef vec share = splat(<real>1 / width), e, n, mean, along_n, factor
    cdef Moments m
    for row from 0 <= row < s.rows * s.stride by s.stride:
        measure_row(&m, f, s.sums + row)
        mean = masked(load(errors + row + last) * load(gains + last), tail_mask(width))
        along_n = mean * masked(centred(load(s.sums + row + last), &m), tail_mask(width))
        for i from 0 <= i < last by LANES:
            e = load(errors + row + i) * load(gains + i)
            mean = mean + e
            along_n = madd(e, centred(load(s.sums + row + i), &m), along_n)
        mean = sum_lanes(mean) * share
        along_n = sum_lanes(along_n) * share * m.inverse_deviation
        factor = m.inverse_deviation * m.scale
        for i from 0 <= i < width by LANES:
            e = load(errors + row + i)
            n = centred(load(s.sums + row + i), &m) * m.inverse_deviation
            store_within(gain_errors, row + i, end, e * n)
            # A fused product would leave its rounding error where one neuron's δ must be zero.
            e = masked(e * load(gains + i), first_lanes(min(width - i, LANES))) - mean
            store_within(s.deltas, row + i, end, madd(-n, along_n, e) * factor)
