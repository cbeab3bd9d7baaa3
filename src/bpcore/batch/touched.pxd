# The inputs that a batch of sparse rows touches, their summed errors, and their step.
#
# Each gets a slot when it is first seen. Threads each take a range of slots, and a slot's errors
# are summed in the order of the rows, so the number of threads changes no bit.

from bpcore.batch.chunk cimport Chunk
from bpcore.batch.optimizers cimport OptimizerStep, apply_step, prefetch_step
from bpcore.batch.sparse cimport first_deltas
from bpcore.batch.workspace cimport Workspace
from bpcore.data.sparse_rows cimport SparseRow, read_sparse_row
from bpcore.linalg.matrix cimport Matrix
from bpcore.model.network cimport Layer
from bpcore.model.sparse_layer cimport add_scaled
from bpcore.runtime.arena cimport Arena, reserve
from bpcore.simd.vector cimport (
    LANES, intp, last_vector, outlined, padded, real, scale_row, splat, store,
)

cdef enum:
    # How many slots ahead the weights are asked for.
    SLOTS_AHEAD = 8
    # Weights that are stored by neuron are copied side by side for their step, this many at a time.
    GATHERED = 256


cdef struct Touched:
    const Chunk* chunk
    intp count, earlier  # the slots in use, and those from before this chunk
    intp* inputs  # for each slot
    intp* slots  # for each input. It is never cleared, and counts only if `inputs` agrees
    char* is_stored  # for each slot: whether some row that has weight stores a value for it
    real* errors  # Σ δ sᵀ, with a row for each slot
    intp stride


cdef inline int open_touched(Touched* t, Arena* arena, const Chunk* chunk) except -1 nogil:
    """Make room for every input. Only the pages of the slots in use are ever touched."""
    cdef const Layer* layer = chunk.sparse.layer
    t.chunk, t.count, t.earlier = chunk, 0, 0
    t.stride = layer.sums if layer.by_neuron else padded(layer.sums)
    t.inputs = <intp*>reserve(arena, layer.inputs * sizeof(intp))
    t.slots = <intp*>reserve(arena, layer.inputs * sizeof(intp))
    t.is_stored = <char*>reserve(arena, layer.inputs)
    t.errors = <real*>reserve(arena, (layer.inputs * t.stride + LANES) * sizeof(real))
    return 0


cdef inline outlined note_inputs(
    Touched* t, const double* weights, const Workspace* workspace
) noexcept nogil:
    """Give slots to the inputs of the chunk. `weights` are those of all the samples, or NULL."""
    cdef SparseRow row = workspace.row
    cdef intp i, entry, input, slot, count = t.count
    cdef intp* inputs = t.inputs
    cdef intp* slots = t.slots
    for i in range(t.chunk.rows):
        read_sparse_row(&t.chunk.sparse.rows, t.chunk.row_numbers[i], &row)
        if weights != NULL and weights[t.chunk.row_numbers[i]] == 0:
            row.stored = 0
        for entry in range(row.entries.count):
            input = row.entries.indices[entry]
            slot = slots[input]
            if <size_t>slot >= <size_t>count or inputs[slot] != input:
                slot = slots[input] = count
                inputs[slot], t.is_stored[slot] = input, False
                count += 1
            t.is_stored[slot] |= entry < row.stored
    t.earlier, t.count = t.count, count


cdef inline outlined sum_errors(
    const Touched* t, intp first, intp end, const Workspace* workspace
) noexcept nogil:
    """Add the chunk's errors to the slots from `first` up to `end`."""
    cdef const Layer* layer = t.chunk.sparse.layer
    cdef SparseRow row = workspace.row
    cdef const real* deltas
    cdef real* errors
    cdef real x
    cdef intp i, entry, slot, j, unused = max(first, t.earlier)
    for i in range(t.chunk.rows):
        read_sparse_row(&t.chunk.sparse.rows, t.chunk.row_numbers[i], &row)
        deltas = first_deltas(t.chunk, i)
        for entry in range(row.entries.count):
            slot, x = t.slots[row.entries.indices[entry]], row.entries.values[entry]
            if not first <= slot < end:
                continue
            errors = t.errors + slot * t.stride
            if layer.by_neuron:
                for j in range(layer.sums):
                    errors[j] = x * deltas[j] + (0 if slot == unused else errors[j])
            elif slot == unused:
                scale_row(errors, deltas, x, layer.sums)
            else:
                add_scaled(errors, 1, deltas, x, layer.sums)
            unused += slot == unused  # the slots were given out in this same order


cdef inline Matrix errors_of(const Touched* t) noexcept nogil:
    return Matrix(t.errors, t.count, t.chunk.sparse.layer.sums, t.stride)


cdef inline void step_by_neuron(
    const Touched* t, const OptimizerStep* step, const intp* slots, intp count
) noexcept nogil:
    cdef const Layer* layer = t.chunk.sparse.layer
    cdef real[4 * GATHERED] room  # for the weights, two arrays of state, and the errors
    cdef real* near[4]
    cdef real* far[3]
    cdef OptimizerStep gathered = step[0]
    cdef intp neuron, i, at
    cdef int array, arrays = 1 + step.optimizer.state_arrays
    far[0], far[1], far[2] = step.parameters, step.first, step.second
    for array in range(4):
        near[array] = &room[array * GATHERED]
        store(near[array] + last_vector(count), splat(0))
    gathered.parameters, gathered.first, gathered.second = near[0], near[1], near[2]
    cdef Matrix errors = Matrix(near[3], 1, count, 0)
    for neuron in range(layer.sums):
        at = layer.weights.at + neuron * layer.stride
        for i in range(count):
            errors.values[i] = t.errors[slots[i] * t.stride + neuron]
        for array in range(arrays):
            for i in range(count):
                near[array][i] = far[array][at + t.inputs[slots[i]]]
        apply_step(&gathered, &errors, 0, 0)
        for array in range(arrays):
            for i in range(count):
                far[array][at + t.inputs[slots[i]]] = near[array][i]


cdef inline outlined step_slots(
    const Touched* t, const OptimizerStep* step, intp first, intp end, bint only_stored
) noexcept nogil:
    cdef const Layer* layer = t.chunk.sparse.layer
    cdef Matrix errors = Matrix(NULL, 1, layer.sums, 0)
    cdef intp[GATHERED] waiting
    cdef intp slot, count = 0, at = layer.weights.at
    for slot in range(first, end):
        if only_stored and not t.is_stored[slot]:
            continue
        if layer.by_neuron:
            waiting[count] = slot
            count = (count + 1) % GATHERED
            if count == 0:
                step_by_neuron(t, step, waiting, GATHERED)
            continue
        if slot + SLOTS_AHEAD < end:
            prefetch_step(step, 1, layer.sums, at + t.inputs[slot + SLOTS_AHEAD] * layer.stride, 0)
        errors.values = t.errors + slot * t.stride
        apply_step(step, &errors, at + t.inputs[slot] * layer.stride, 0)
    if count:
        step_by_neuron(t, step, waiting, count)
