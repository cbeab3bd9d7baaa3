# An epoch for all the members. A block of rows is read once, and then threads divide the packs.

from libc.stdint cimport int64_t

from bpcore.batch.optimizers cimport Rule
from bpcore.data.samples cimport Samples, gather_targets, select_rows
from bpcore.data.source cimport gather
from bpcore.lanes.batches cimport lane_chunk_rows, learn_batches_in_lanes, set_batch_rates
from bpcore.lanes.pack cimport Pack, Rows, Settings, copy_from_lanes, copy_into_lanes
from bpcore.lanes.passes cimport Passes, neurons_in, open_passes
from bpcore.lanes.samples cimport band_width, learn_samples_in_lanes, set_sample_rates
from bpcore.linalg.matrix cimport Matrix
from bpcore.model.losses cimport Objective
from bpcore.model.network cimport Network, last_layer, public_size
from bpcore.per_sample.updates cimport Rates
from bpcore.runtime.arena cimport Arena, allocate, allocate_zeroed
from bpcore.runtime.call cimport Call, poll_periodically, run_in_parallel
from bpcore.simd.vector cimport (
    L2_VALUES, LANES, all_finite, intp, padded_stride, real, splat, store, vectors_in,
)

cdef enum:
    LONGEST_BLOCK = 256
    # Rows × packs × parameters that pay for starting a thread.
    LANE_WORK_FOR_A_THREAD = 1 << 20


cdef enum Learning:
    NO_LEARNING, PER_SAMPLE, IN_BATCHES


# The caller's matrices. Each has a column for each member.
cdef struct Members:
    intp count, value_rows
    const real* values  # as a pack has them
    real* learned  # gets the values after the epoch
    const real* weights  # a row for each row of the data; NULL for the samples' own weights
    const real* rescaling  # or NULL
    const Settings* settings
    const Rates* rates  # for per-sample learning
    int64_t* steps
    double* losses  # gets each member's summed loss, or NaN


cdef struct LaneEpoch:
    Call* call
    const Samples* samples
    const Members* members
    Learning learning
    const Rule* rule  # what the members' rules share; NULL unless they learn in batches
    Pack* packs
    intp pack_count, first_remembered
    Rows block
    real* weights  # of the block, with a column for each lane of each pack
    real* gathered
    Passes* passes  # for each thread
    real* spare  # room for a pack's values, for each thread


cdef inline intp lane_threads(const Network* network, intp members, intp rows) noexcept nogil:
    """How many threads the work would pay for."""
    cdef intp packs = vectors_in(members)
    cdef double work = <double>rows * packs * (public_size(network) + 8 * neurons_in(network))
    return <intp>min(<double>packs, work / LANE_WORK_FOR_A_THREAD)


cdef inline bint is_weighted(const Members* members, const Samples* samples) noexcept nogil:
    return members.weights != NULL or samples.weights != NULL


cdef inline real weight_for(
    const Members* members, const Samples* samples, intp row, intp member
) noexcept nogil:
    if members.weights == NULL:
        return <real>samples.weights[row]
    return members.weights[row * members.count + member]


cdef inline intp first_to_remember(const Members* members, const Samples* samples) noexcept nogil:
    """Without momentum, only each member's last sample of any weight has to leave its ΔW."""
    cdef intp member, at, row, first = samples.count - 1
    for member in range(members.count):
        if members.rates[member].carry != 0:
            return 0
        at = samples.count - 1
        while at > 0 and is_weighted(members, samples) and select_rows(samples, at, 1, &row):
            if weight_for(members, samples, row, member) > 0:
                break
            at -= 1
        first = min(first, at)
    return first


cdef inline int open_packs(LaneEpoch* e, const Network* network) except -1 nogil:
    cdef Arena* arena = &e.call.arena
    cdef const Members* m = e.members
    cdef intp index, first, count = public_size(network)
    cdef intp gradient_rows = count if e.learning == IN_BATCHES else 0
    cdef intp ends = network.layers[0].inputs + last_layer(network).neurons
    cdef intp rescaling_rows = 0 if m.rescaling == NULL else 2 * ends
    cdef intp room = (m.value_rows + gradient_rows + rescaling_rows) * LANES
    cdef real* values = allocate(arena, e.pack_count * room)
    cdef Pack* pack
    e.packs = <Pack*>allocate_zeroed(arena, e.pack_count * sizeof(Pack))
    for index in range(e.pack_count):
        pack, first = &e.packs[index], index * LANES
        pack.members, pack.values = min(<intp>LANES, m.count - first), values + index * room
        pack.stride, pack.gradient = room // LANES, pack.values + m.value_rows * LANES
        pack.settings, pack.steps = m.settings + first, m.steps + first
        copy_into_lanes(pack.values, m.values + first, m.value_rows, m.count, pack.members)
        if is_weighted(m, e.samples):
            pack.weights = e.weights + first
        if m.rescaling != NULL:
            pack.rescaling = pack.gradient + gradient_rows * LANES
            copy_into_lanes(pack.rescaling, m.rescaling + first, 2 * ends, m.count, pack.members)
        if e.learning == PER_SAMPLE:
            set_sample_rates(pack, m.rates + first)
        elif e.learning == IN_BATCHES:
            set_batch_rates(pack, e.rule, count)
    return 0


cdef inline intp open_lane_epoch(
    LaneEpoch* e, const Network* network, const Objective* objective
) except -1 nogil:
    """Return the most rows that a block may have."""
    cdef Arena* arena = &e.call.arena
    cdef intp inputs = network.layers[0].inputs, outputs = last_layer(network).neurons
    cdef intp thread, capacity = lane_chunk_rows(network)
    cdef intp rows = L2_VALUES // 4 // ((inputs + outputs) * LANES) // capacity * capacity
    rows = min(max(rows, capacity), <intp>LONGEST_BLOCK, e.samples.count)
    e.pack_count = vectors_in(e.members.count)
    e.block.inputs = allocate(arena, rows * inputs * LANES)
    e.block.targets = allocate(arena, rows * outputs * LANES)
    e.gathered = allocate(arena, rows * max(inputs, outputs))
    # Idle lanes keep a weight of zero.
    e.block.weights_stride = is_weighted(e.members, e.samples) * padded_stride(e.members.count)
    e.weights = <real*>allocate_zeroed(arena, rows * e.block.weights_stride * sizeof(real))
    if e.learning == PER_SAMPLE:
        e.first_remembered = first_to_remember(e.members, e.samples)
        capacity = band_width(network, e.first_remembered == 0)
    e.passes = <Passes*>allocate_zeroed(arena, e.call.threads * sizeof(Passes))
    for thread in range(e.call.threads):
        open_passes(&e.passes[thread], arena, network, objective, capacity)
    e.spare = allocate(arena, e.call.threads * e.members.value_rows * LANES)
    open_packs(e, network)
    return rows


cdef inline void spread_over_lanes(real* target, const real* values, intp count) noexcept nogil:
    cdef intp i
    for i in range(count):
        store(target + i * LANES, splat(values[i]))


cdef inline bint read_block(LaneEpoch* e) noexcept nogil:
    """False for bad data."""
    cdef intp[LONGEST_BLOCK] row_numbers
    cdef const Members* m = e.members
    cdef intp inputs = e.passes.first.inputs, outputs = e.passes.last.neurons
    cdef intp row, member, rows = e.block.count
    cdef real* weights
    cdef Matrix targets = Matrix(e.gathered, rows, outputs, outputs)
    if not (
        select_rows(e.samples, e.block.first, rows, row_numbers)
        and gather_targets(e.samples, &e.passes.objective.limits, row_numbers, targets)
    ):
        return False
    spread_over_lanes(e.block.targets, e.gathered, rows * outputs)
    for row in range(rows if is_weighted(m, e.samples) else 0):
        weights = e.weights + row * e.block.weights_stride
        for member in range(m.count):
            weights[member] = weight_for(m, e.samples, row_numbers[row], member)
    gather(&e.samples.inputs, row_numbers, Matrix(e.gathered, rows, inputs, inputs))
    spread_over_lanes(e.block.inputs, e.gathered, rows * inputs)
    return all_finite(e.gathered, rows * inputs)


cdef inline void learn_block_part(void* job, intp part) noexcept nogil:
    cdef LaneEpoch* e = <LaneEpoch*>job
    cdef Passes* p = &e.passes[part]
    cdef intp first = e.pack_count * part // e.call.threads
    cdef intp end = e.pack_count * (part + 1) // e.call.threads
    cdef intp index, lane, band = p.capacity
    cdef real* spare = e.spare + part * e.members.value_rows * LANES
    cdef real[LANES] losses
    if e.learning == PER_SAMPLE:
        for index from first <= index < end by band:
            learn_samples_in_lanes(
                p, e.packs + index, min(band, end - index), &e.block, e.first_remembered
            )
    else:
        for index in range(first, end):
            learn_batches_in_lanes(p, e.packs + index, &e.block, e.rule, e.samples.count, spare)
    for index in range(first, end):
        store(losses, e.packs[index].loss)
        e.packs[index].loss = splat(0)
        for lane in range(e.packs[index].members):
            e.members.losses[index * LANES + lane] += losses[lane]


cdef inline bint run_in_lanes(
    Call* call, const Network* network, const Samples* samples, const Objective* objective,
    Learning learning, const Rule* rule, const Members* members,
) except -1 nogil:
    """Add each member's loss to `members.losses`, and fill `learned`. False for bad data."""
    cdef LaneEpoch e
    e.call, e.samples, e.members, e.learning, e.rule = call, samples, members, learning, rule
    cdef intp index, lane, first, rows = open_lane_epoch(&e, network, objective)
    cdef real[LANES] zeros
    for first from 0 <= first < samples.count by rows:
        e.block.first, e.block.count = first, min(rows, samples.count - first)
        poll_periodically(call, e.block.count * e.pack_count * e.passes.count)
        if call.abandoned or not read_block(&e):
            return False
        run_in_parallel(call, learn_block_part, &e)
    for index in range(0 if learning == NO_LEARNING else e.pack_count):
        store(zeros, copy_from_lanes(
            members.learned + index * LANES, e.packs[index].values, members.value_rows,
            members.count, e.packs[index].members,
        ))
        for lane in range(e.packs[index].members):
            members.losses[index * LANES + lane] += zeros[lane]
    return True
