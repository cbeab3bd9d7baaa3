# Steps of the first layer that cost only the inputs that a batch of sparse rows touches.
#
# Under gradient descent the other inputs' steps are deferred, which changes only the rounding.
# Lazy Adam skips them.

from bpcore.batch.chunk cimport Chunk, Span
from bpcore.batch.drift_log cimport (
    LOGGED_STEPS, DriftLog, SquareSums, add_square_sums, drift_in_step, drift_since, drifted,
    log_step, open_drift_log,
)
from bpcore.batch.optimizers cimport OptimizerStep, Rule, apply_step, prefetch_step
from bpcore.batch.touched cimport (
    SLOTS_AHEAD, Touched, errors_of, note_inputs, open_touched, step_slots, sum_errors,
)
from bpcore.batch.whole_gradient cimport sum_of_squares
from bpcore.batch.workspace cimport Workspace
from bpcore.linalg.matrix cimport Matrix
from bpcore.linalg.sparse cimport SparseVector
from bpcore.model.drift cimport (
    Deferred, Drift, apply_drift, fold_in_shift, no_drift, open_deferred, steps_taken_by,
)
from bpcore.model.sparse_layer cimport Reach, SparseLayer, reached, sparse_product
from bpcore.runtime.arena cimport Arena, allocate, allocate_zeroed
from bpcore.runtime.call cimport Call, run_in_parallel
from bpcore.simd.vector cimport REAL_TINY, intp, outlined, prefetch, real


cdef enum BatchForm:
    WHOLE, DEFERRED, LAZY


cdef struct SparseSteps:
    BatchForm form
    Call* call
    Touched touched
    const Workspace* workspaces
    real* shift_errors  # those of q and a; or NULL
    OptimizerStep step
    bint drifts  # whether an input that is zero would move at all
    Deferred deferred
    DriftLog log
    bint keeps_squares
    SquareSums squares
    real* zeros  # z for each slot, if a lazy step must correct q


cdef inline SparseSteps* open_sparse_steps(
    BatchForm form, Reach reach, const Chunk* chunk, const Workspace* workspaces,
    real* shift_errors, const Rule* rule, real* memory,
) except NULL nogil:
    cdef Arena* arena = &chunk.call.arena
    cdef SparseSteps* p = <SparseSteps*>allocate_zeroed(arena, sizeof(SparseSteps))
    cdef bint has_velocity = form == DEFERRED and rule.optimizer.state_arrays
    p.form, p.call, p.workspaces, p.shift_errors = form, chunk.call, workspaces, shift_errors
    p.drifts = form == DEFERRED and (has_velocity or rule.l2 != 0 or rule.input_l1 != 0)
    p.keeps_squares = rule.reports_batches and rule.l2 != 0
    open_touched(&p.touched, arena, chunk)
    open_deferred(&p.deferred, arena, chunk.sparse, reach, memory if has_velocity else NULL)
    if p.drifts:
        open_drift_log(&p.log, arena)
    if p.keeps_squares:
        add_square_sums(&p.squares, &p.deferred, Reach(NULL, chunk.sparse.layer.inputs), 1)
    if form == LAZY and shift_errors != NULL:
        p.zeros = allocate(arena, chunk.sparse.layer.inputs)
    return p


cdef inline Span share_of(const SparseSteps* p, intp part, intp first, intp end) noexcept nogil:
    cdef intp each = (end - first + p.call.threads - 1) // p.call.threads
    return Span(first + part * each, max(0, min(each, end - first - part * each)))


cdef inline outlined catch_up(const SparseSteps* p, Reach inputs, Span share) noexcept nogil:
    """Give some inputs the steps that they have missed."""
    cdef const Deferred* d = &p.deferred
    cdef const SparseLayer* s = d.layer
    cdef intp i, j, input, taken, end = share.first + share.rows
    cdef real distance
    cdef real* w
    cdef Drift drift
    for i in range(share.first, end):
        if i + SLOTS_AHEAD < end and not s.layer.by_neuron:
            input = reached(inputs, i + SLOTS_AHEAD)
            prefetch(d.steps_taken + input)
            prefetch_step(&p.step, 1, s.layer.sums, s.layer.weights.at + input * s.input_step, 0)
        input = reached(inputs, i)
        taken, d.steps_taken[input] = steps_taken_by(d, input), d.now
        if taken == d.now:
            continue
        if p.step.l1_step:  # this is deferred only where nothing else moves the weights
            w, distance = s.weights.values + input * s.input_step, (d.now - taken) * p.step.l1_step
            for j in range(s.layer.sums):
                w[j * s.sum_step] -= min(max(w[j * s.sum_step], -distance), distance)
        else:
            drift = drift_since(&p.log, taken)
            apply_drift(d, input, &drift)


cdef inline void catch_up_touched(void* job, intp part) noexcept nogil:
    cdef SparseSteps* p = <SparseSteps*>job
    cdef const Touched* t = &p.touched
    catch_up(p, Reach(t.inputs, t.count), share_of(p, part, t.earlier, t.count))


cdef inline void catch_up_all(void* job, intp part) noexcept nogil:
    cdef SparseSteps* p = <SparseSteps*>job
    catch_up(p, p.deferred.reach, share_of(p, part, 0, p.deferred.reach.count))


cdef inline void before_chunk(SparseSteps* p, const double* weights) noexcept nogil:
    """Find the inputs of the chunk, and bring their weights up to date."""
    if p.touched.chunk.first_in_batch == 0:
        p.touched.count = 0
    note_inputs(&p.touched, weights, p.workspaces)
    if p.drifts and p.deferred.now:
        run_in_parallel(p.call, catch_up_touched, p)


cdef inline void sum_part(void* job, intp part) noexcept nogil:
    cdef SparseSteps* p = <SparseSteps*>job
    cdef Span share = share_of(p, part, 0, p.touched.count)
    sum_errors(&p.touched, share.first, share.first + share.rows, &p.workspaces[part])


cdef inline void sum_sparse_errors(SparseSteps* p) noexcept nogil:
    run_in_parallel(p.call, sum_part, p)


cdef inline double squared_weights(const SparseSteps* p) noexcept nogil:
    """The sum of squares of W, as it would be with every step taken."""
    return p.squares.ww


cdef inline double squared_errors(const SparseSteps* p) noexcept nogil:
    """The sum of squares of Σ δ xᵀ over the whole matrix."""
    cdef const SparseLayer* s = p.deferred.layer
    cdef double of_a, total = sum_of_squares(errors_of(&p.touched))
    cdef intp i
    for i in range(s.shift.columns):
        of_a = p.shift_errors[s.shift.stride + i]
        total += of_a * (2 * p.shift_errors[i] + of_a * s.zeros_squared)
    return 0 if total < 0 else total


cdef inline void step_part(void* job, intp part) noexcept nogil:
    cdef SparseSteps* p = <SparseSteps*>job
    cdef Span share = share_of(p, part, 0, p.touched.count)
    step_slots(&p.touched, &p.step, share.first, share.first + share.rows, p.form == LAZY)


cdef inline void deferring_step(SparseSteps* p) noexcept nogil:
    cdef Deferred* d = &p.deferred
    cdef Matrix shift = d.layer.shift
    cdef Reach touched = Reach(p.touched.inputs, p.touched.count)
    cdef Drift drift = drift_in_step(&p.step)
    cdef OptimizerStep of_shift = p.step
    cdef intp i
    if p.keeps_squares:
        add_square_sums(&p.squares, d, touched, -1)
    run_in_parallel(p.call, step_part, p)
    if p.keeps_squares:
        p.squares = drifted(p.squares, drift)
        add_square_sums(&p.squares, d, touched, 1)
    if shift.values != NULL:
        of_shift.parameters, of_shift.first = shift.values, d.shift_velocity
        shift.values = p.shift_errors
        apply_step(&of_shift, &shift, 0, shift.stride)
    if not p.drifts:
        return
    log_step(&p.log, d.now, drift)
    d.now += 1
    for i in range(touched.count):
        d.steps_taken[touched.inputs[i]] = d.now
    if d.now == LOGGED_STEPS:  # start the log again
        run_in_parallel(p.call, catch_up_all, p)
        for i in range(d.reach.count):
            d.steps_taken[reached(d.reach, i)] = 0
        d.now, p.log.within[0], p.log.after[0] = 0, no_drift(), no_drift()


cdef inline void lazy_step_with_shift(SparseSteps* p) noexcept nogil:
    """The touched inputs get z's part of their gradient, and q follows their weights."""
    cdef const SparseLayer* s = p.deferred.layer
    cdef const Touched* t = &p.touched
    cdef const real* of_a = p.shift_errors + s.shift.stride
    cdef SparseVector zeros = SparseVector(t.count, t.inputs, p.zeros)
    cdef SparseVector none = SparseVector(0, NULL, NULL)
    cdef real* before = p.deferred.shift_velocity  # which is otherwise unused
    cdef real* after = before + s.shift.stride
    cdef const real* nothing = s.shift.values + s.shift.stride  # a stays zero
    cdef intp slot, i
    for slot in range(t.count):
        p.zeros[slot] = s.rows.zeros[t.inputs[slot]]
        for i in range(s.layer.sums):
            t.errors[slot * t.stride + i] += p.zeros[slot] * of_a[i]
    sparse_product(s, s.weights.values, zeros, none, nothing, before)
    run_in_parallel(p.call, step_part, p)
    sparse_product(s, s.weights.values, zeros, none, nothing, after)
    for i in range(s.layer.sums):
        s.shift.values[i] += after[i] - before[i]


cdef inline outlined take_sparse_step(
    SparseSteps* p, const OptimizerStep* step, const Rule* rule
) noexcept nogil:
    p.step = step[0]
    if p.form == DEFERRED:
        deferring_step(p)
        return
    # PyTorch's SparseAdam adds it before the bias correction.
    p.step.epsilon = max(<real>rule.epsilon, REAL_TINY)
    if p.shift_errors == NULL:
        run_in_parallel(p.call, step_part, p)
    else:
        lazy_step_with_shift(p)


cdef inline void close_sparse_steps(SparseSteps* p) noexcept nogil:
    if p.drifts:
        run_in_parallel(p.call, catch_up_all, p)
    if p.form == DEFERRED:
        fold_in_shift(&p.deferred)
