# The sparse form of the first layer: a sample costs only the weights of its stored values.
#
# With μ = carry, an input that has been zero for k samples owes its weights (μ + … + μ^k) ΔW,
# and its ΔW has shrunk by μ^k. The sums allow for that, and the input's next update pays it.

from libc.math cimport expm1, fabs, log, pow

from bpcore.data.samples cimport Samples
from bpcore.data.sparse_rows cimport (
    SparseRow, SparseRows, open_sparse_row, prefetch_sparse_row, read_sparse_row,
)
from bpcore.linalg.sparse cimport SparseVector
from bpcore.model.activations cimport activate
from bpcore.model.drift cimport (
    Deferred, Drift, apply_drift, fold_in_shift, followed_by, no_drift, open_deferred,
    steps_taken_by, stop_input,
)
from bpcore.model.network cimport Network, signals_in_trace
from bpcore.model.signals cimport Signals
from bpcore.model.sparse_layer cimport (
    Reach, SparseLayer, add_scaled, open_sparse_layer, reached, sparse_product, sparse_sums,
)
from bpcore.per_sample.backpropagation cimport compute
from bpcore.per_sample.updates cimport Rates
from bpcore.runtime.arena cimport Arena, allocate, allocate_piece, allocate_zeroed, reserve
from bpcore.simd.vector cimport (
    LANES, REAL_EPSILON, all_finite, intp, load, madd, outlined, real, scale_row, splat, store, vec,
)

cdef enum:
    # The usual momentum has died away after this many samples.
    TABLED_AGES = 256


cdef struct SparseStage:
    Deferred deferred
    Rates rates
    SparseRow row, coming
    real* owed  # for each of the row's entries: its value times the share of ΔW that is owed
    real* errors  # gain δ, padded with zeros
    intp settled  # the age from which nothing changes any more
    Drift* drifts  # by age, up to that or TABLED_AGES


cdef inline void compute_sparse(
    const SparseLayer* s, const SparseRow* row, real* trace
) noexcept nogil:
    cdef Signals signals = signals_in_trace(s.layer, trace, trace)
    cdef Network above = s.rest
    above.layers, above.depth = above.layers + 1, above.depth - 1
    sparse_sums(s, row, row, signals.sums)
    activate(&s.layer.activation, &signals)
    compute(&above, signals.outputs, trace)


cdef inline SparseStage* open_sparse_stage(
    Arena* arena, const Network* network, const Samples* samples, Rates rates, real* updates,
    Reach reach,
) except NULL nogil:
    cdef SparseStage* stage = <SparseStage*>allocate_zeroed(arena, sizeof(SparseStage))
    cdef SparseLayer* s = open_sparse_layer(arena, network, &samples.inputs, samples, True)
    cdef Deferred* d = &stage.deferred
    cdef intp i, width = s.layer.inputs
    stage.rates = rates
    open_deferred(d, arena, s, reach, updates)
    open_sparse_row(&stage.row, arena, width)
    open_sparse_row(&stage.coming, arena, width)
    stage.owed = <real*>reserve(arena, 2 * width * sizeof(real))
    stage.errors = allocate(arena, s.layer.sums)
    stage.drifts = <Drift*>allocate_piece(arena, (TABLED_AGES + 1) * sizeof(Drift))
    stage.drifts[0] = no_drift()
    stage.settled = samples.count
    for i in range(1, 1 + min(samples.count, <intp>TABLED_AGES)):
        stage.drifts[i] = followed_by(stage.drifts[i - 1], Drift(1, rates.carry, 0, rates.carry))
        if stage.drifts[i].vv < REAL_EPSILON * REAL_EPSILON:
            stage.drifts[i].vv, stage.settled = 0, i
            break
    if rates.carry == 0 and s.layer.weights.learns:  # ΔW is then the last sample's alone
        for i in range(reach.count):
            stop_input(d, reached(reach, i))
    return stage


cdef inline Drift drift_of(const SparseStage* stage, intp input) noexcept nogil:
    cdef intp age = min(stage.deferred.now - steps_taken_by(&stage.deferred, input), stage.settled)
    cdef double carry = stage.rates.carry
    if age <= TABLED_AGES:
        return stage.drifts[age]
    cdef double mean_power = 1 if carry == 1 else expm1(age * log(carry)) / (carry - 1) / age
    return Drift(1, carry * mean_power * age, 0, pow(carry, <double>age))


cdef inline bint advance_row(
    SparseStage* stage, const intp* row_numbers, intp row, intp rows
) noexcept nogil:
    """Read a row of a block, and the one after it; False unless it is finite."""
    cdef const SparseRows* source = &stage.deferred.layer.rows
    if row == 0:
        read_sparse_row(source, row_numbers[0], &stage.coming)
    stage.row, stage.coming = stage.coming, stage.row
    stage.coming.entries.count = 0
    if row + 3 < rows:
        prefetch_sparse_row(source.source, row_numbers[row + 3])
    if row + 1 < rows:
        read_sparse_row(source, row_numbers[row + 1], &stage.coming)
    cdef SparseVector x = stage.row.entries
    return x.count == 0 or all_finite(x.values, x.count)


cdef inline outlined deferred_sums(SparseStage* stage, real* sums) noexcept nogil:
    cdef const Deferred* d = &stage.deferred
    cdef SparseVector owed = stage.row.entries
    cdef intp i
    sparse_sums(d.layer, &stage.row, &stage.coming, sums)
    if stage.rates.carry != 0 and d.layer.layer.weights.learns:
        for i in range(owed.count):
            stage.owed[i] = <real>drift_of(stage, owed.indices[i]).wv * owed.values[i]
        owed.values = stage.owed
        sparse_product(d.layer, d.velocity, owed, stage.coming.entries, sums, sums)


cdef inline void update_input(
    const SparseStage* stage, real* weights, real* updates, intp step, Drift drift, real x
) noexcept nogil:
    """Pay what is owed, and then take this sample's step."""
    cdef real owed = <real>drift.wv, carry = <real>(drift.vv * stage.rates.carry), change
    cdef const real* errors = stage.errors
    cdef intp i, count = stage.deferred.layer.layer.sums
    cdef vec earlier, update
    if step != 1:
        for i in range(count):
            change = x * errors[i] + carry * updates[i * step]
            weights[i * step] += owed * updates[i * step] + change
            updates[i * step] = change
        return
    for i from 0 <= i < count by LANES:
        earlier = load(updates + i)
        update = madd(splat(x), load(errors + i), splat(carry) * earlier)
        store(weights + i, load(weights + i) + madd(splat(owed), earlier, update))
        store(updates + i, update)


cdef inline outlined update_stored(
    SparseStage* stage, const real* deltas, bint is_last
) noexcept nogil:
    """Update the weights of the row's entries."""
    cdef Deferred* d = &stage.deferred
    cdef const SparseLayer* s = d.layer
    cdef SparseVector x = stage.row.entries
    cdef real* weights = s.weights.values
    cdef intp i, at
    if not s.layer.weights.learns:
        return
    scale_row(stage.errors, deltas, stage.rates.gain, s.layer.sums)
    for i in range(x.count):
        at = x.indices[i] * s.input_step
        if stage.rates.carry == 0 and not is_last:
            add_scaled(weights + at, s.sum_step, stage.errors, x.values[i], s.layer.sums)
        else:
            update_input(
                stage, weights + at, d.velocity + at, s.sum_step, drift_of(stage, x.indices[i]),
                x.values[i],
            )
            d.steps_taken[x.indices[i]] = d.now + 1
    for i in range(s.shift.rows):
        at = i * s.shift.stride
        update_input(
            stage, s.shift.values + at, d.shift_velocity + at, 1, no_drift(),
            1 if i else stage.row.overlap,
        )
    d.now += 1


cdef inline bint has_come_to_rest(const Deferred* d, intp input) noexcept nogil:
    """Whether an input's ΔW is so small that it can never move a weight again."""
    cdef const SparseLayer* s = d.layer
    cdef intp at = input * s.input_step
    for _ in range(s.layer.sums):
        if not fabs(d.velocity[at]) <= REAL_EPSILON * REAL_EPSILON * fabs(s.weights.values[at]):
            return False
        at += s.sum_step
    return True


cdef inline outlined close_sparse_stage(SparseStage* stage) noexcept nogil:
    """Leave W and ΔW as the plain steps would."""
    cdef const Deferred* d = &stage.deferred
    cdef Drift drift
    cdef intp i, input
    if not d.layer.layer.weights.learns:
        return
    for i in range(d.reach.count if stage.rates.carry != 0 else 0):
        input = reached(d.reach, i)
        drift = drift_of(stage, input)
        apply_drift(d, input, &drift)
        if d.reach.inputs != NULL and has_come_to_rest(d, input):
            stop_input(d, input)  # so that the next call need not reach it
    fold_in_shift(d)
