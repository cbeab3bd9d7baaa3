"""The kernels of one build, bound to a network's buffers."""

from threading import Thread

cimport cython
cimport numpy as cnp
from cpython.pystate cimport PyThreadState
from libc.math cimport NAN
from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memcpy, memset

from bpcore cimport batches, inference, jacobians, per_sample, steps
from bpcore.arena cimport Arena, release, take, take_bytes
from bpcore.batches cimport Totals, batch_threads
from bpcore.call cimport Call, PyThread_get_thread_ident, help_until_ended
from bpcore.inference cimport inference_threads
from bpcore.losses cimport Loss, Objective
from bpcore.network cimport Activation, Layer, Network, last_layer, public_size
from bpcore.one_pass cimport update_if_safe
from bpcore.optimizers cimport Optimizer, Rule, arrays_remembered
from bpcore.per_sample cimport Form, publish_errors
from bpcore.rows cimport Matrix
from bpcore.samples cimport Samples
from bpcore.source cimport Element, Scaling, Source, gather, scaled, write_outputs
from bpcore.steps cimport Lesson, Pace
from bpcore.system cimport FLUSH_TO_ZERO, counter_store, float_mode, set_float_mode
from bpcore.vector cimport (
    LANES, LINE, all_finite, intp, is_finite, last_vector, padded, real, splat, store, vec,
)

cnp.import_array()

include "arguments.pxi"
include "scope.pxi"

cdef extern from "Python.h" nogil:
    PyThreadState* PyEval_SaveThread()
    void PyEval_RestoreThread(PyThreadState* state)

cdef enum:
    # One sample's scratch goes on the stack if it fits in 16 KiB.
    STACK_VECTORS = 256 * LINE // LANES
    # A sample through fewer parameters than this is over in microseconds, and keeps the GIL.
    BRIEF_PARAMETERS = 1 << 15


# One sample's scratch.
cdef struct Row:
    real* x
    real* target
    real* losses
    real* trace
    real* errors
    Arena arena


@cython.final
cdef class Engine:
    """Implements the interface that `bpnet._engine.Engine` describes."""

    cdef Network network
    cdef Scaling input_scaling, output_scaling
    cdef intp inputs, outputs
    cdef real* trace
    cdef char* traced
    cdef Arena arena
    cdef Arena scratch  # of the last long call
    cdef list owned  # keeps alive what the pointers point into

    def __cinit__(self, model, kernels):
        cdef Network* network = &self.network
        cdef intp index
        self.owned = [model]
        network.size, network.trace_size = len(model.parameters), len(model.trace)
        network.parameters = reals_of(model.parameters, network.size)
        network.has_thresholds = model.thresholds
        network.depth = len(model.plans)
        require(network.depth > 0, "no layers")
        network.layers = <Layer*>take_bytes(&self.arena, network.depth * sizeof(Layer))
        for index in range(network.depth):
            network.layers[index] = as_layer(model.plans[index], kernels[index], network)
            require(
                index == 0 or network.layers[index].inputs == network.layers[index - 1].neurons,
                "layers that do not connect",
            )
        self.inputs, self.outputs = network.layers[0].inputs, last_layer(network).neurons
        self.trace = reals_of(model.trace, network.trace_size)
        self.traced = <char*>data_of(model.traced, cnp.NPY_BOOL, network.depth)
        self.input_scaling = as_scaling(model.input_scaling, self.inputs, self.owned)
        self.output_scaling = as_scaling(model.output_scaling, self.outputs, self.owned)

    def __dealloc__(self):
        release(&self.arena)
        release(&self.scratch)

    # One sample.

    cdef int open_row(self, Row* row, vec* stack, size_t stack_bytes) except -1:
        cdef intp trace_size = self.network.trace_size
        cdef size_t size = padded(self.inputs) + 2 * padded(self.outputs) + 2 * trace_size
        row.arena = Arena(NULL, NULL)
        row.trace = <real*>stack if size * sizeof(real) <= stack_bytes else take(&row.arena, size)
        row.errors = row.trace + trace_size
        row.x = row.errors + trace_size
        row.target = row.x + padded(self.inputs)
        row.losses = row.target + padded(self.outputs)
        return 0

    cdef bint read_input(self, object x, Row* row) except -1:
        cdef intp width = self.inputs
        return read_row(x, width, &self.input_scaling, row.x) and all_finite(row.x, width)

    cdef bint read_target(self, object target, const Objective* objective, Row* row) except -1:
        cdef real[LINE] label
        cdef intp i
        if isinstance(target, (float, int)):
            target = (target,)
        elif isinstance(target, cnp.generic):
            target = (target.item(),)
        if read_row(target, self.outputs, &self.output_scaling, row.target):
            for i in range(self.outputs):
                if not objective.low <= row.target[i] <= objective.high:
                    return False
            return True
        if last_layer(&self.network).activation != Activation.SOFTMAX:
            return False
        if not read_row(target, 1, &self.output_scaling, label):
            return False
        for i in range(padded(self.outputs)):
            row.target[i] = i == label[0]
        return 0 <= label[0] < self.outputs and label[0] == <intp>label[0]

    cdef PyThreadState* release_gil(self) noexcept:
        return NULL if self.network.size < BRIEF_PARAMETERS else PyEval_SaveThread()

    cdef void publish(self, const Row* row) noexcept:
        """Trace a sample. The GIL is held, so readers never see parts of two."""
        cdef const Layer* last = last_layer(&self.network)
        cdef intp start = self.network.layers[0].sums_at
        cdef intp size = last.outputs_at + padded(last.neurons) - start
        memcpy(self.trace + start, row.trace + start, size * sizeof(real))
        memset(self.traced, 1, self.network.depth)

    def compute_row(self, x):
        cdef vec[STACK_VECTORS] stack
        cdef Row row
        cdef PyThreadState* released
        self.open_row(&row, stack, sizeof(stack))
        try:
            if not self.read_input(x, &row):
                return None
            released = self.release_gil()
            steps.compute(&self.network, row.x, row.trace)
            if released != NULL:
                PyEval_RestoreThread(released)
            output = cnp.PyArray_SimpleNew(1, <cnp.npy_intp*>&self.outputs, REAL_TYPE)
            write_outputs(
                &self.output_scaling, row.trace + last_layer(&self.network).outputs_at, 1,
                self.outputs, <real*>cnp.PyArray_DATA(output),
            )
            self.publish(&row)
            return output
        finally:
            release(&row.arena)

    def calculate_error(self, target, objective, double weight, errors):
        cdef Objective wanted = as_objective(objective)
        cdef real* published = reals_of(errors, self.network.trace_size)
        cdef Row row
        cdef Lesson lesson
        cdef real loss
        self.open_row(&row, NULL, 0)
        try:
            if not self.read_target(target, &wanted, &row):
                return NAN
            lesson = Lesson(&wanted, row.target, &weight, row.losses)
            memcpy(row.trace, self.trace, self.network.trace_size * sizeof(real))
            with nogil:
                loss = steps.calculate_error(&self.network, &lesson, row.trace, row.errors)
            publish_errors(&self.network, row.errors, published)
            return loss
        finally:
            release(&row.arena)

    def calculate_updates(self, x, double rate, double momentum, errors, updates):
        cdef real* deltas = reals_of(errors, self.network.trace_size)
        cdef real* written = reals_of(updates, self.network.size)
        cdef Pace pace = as_pace(rate, momentum)
        cdef Row row
        self.open_row(&row, NULL, 0)
        try:
            require(self.read_input(x, &row), "an input that is no finite vector")
            with nogil:
                steps.calculate_updates(&self.network, pace, row.x, self.trace, deltas, written)
        finally:
            release(&row.arena)

    def update_network(self, updates):
        cdef real* added = reals_of(updates, self.network.size)
        with nogil:
            steps.update_network(&self.network, added)

    def learn_row(self, x, target, objective, double rate, double momentum, errors, updates):
        cdef Objective wanted = as_objective(objective)
        cdef real* published = reals_of(errors, self.network.trace_size)
        cdef real* written = reals_of(updates, self.network.size)
        cdef Pace pace = as_pace(rate, momentum)
        cdef uint64_t mode = float_mode()
        cdef vec[STACK_VECTORS] stack
        cdef Row row
        cdef Lesson lesson
        cdef PyThreadState* released
        cdef real loss
        cdef bint learned
        self.open_row(&row, stack, sizeof(stack))
        try:
            if not (self.read_input(x, &row) and self.read_target(target, &wanted, &row)):
                return None
            lesson = Lesson(&wanted, row.target, NULL, row.losses)
            released = self.release_gil()
            set_float_mode(mode | FLUSH_TO_ZERO)
            steps.compute(&self.network, row.x, row.trace)
            loss = steps.calculate_error(&self.network, &lesson, row.trace, row.errors)
            learned = is_finite(loss) and update_if_safe(
                &self.network, pace, row.x, row.trace, row.errors, written
            )
            set_float_mode(mode)
            if released != NULL:
                PyEval_RestoreThread(released)
            if not learned:
                return None
            self.publish(&row)
            publish_errors(&self.network, row.errors, published)
            return loss
        finally:
            release(&row.arena)

    # Many samples.

    cdef Samples read_samples(self, samples) except *:
        return as_samples(samples, &self.network, self.input_scaling, self.output_scaling)

    cdef double unless_diverged(self, double loss, const real* memory, intp arrays) noexcept nogil:
        cdef intp size = self.network.size
        if all_finite(self.network.parameters, size) and (
            arrays == 0 or all_finite(memory, arrays * size)
        ):
            return loss
        return NAN

    def compute(self, inputs, outputs, intp threads):
        cdef Source source = as_source(inputs, self.inputs, self.input_scaling)
        cdef real* written = reals_of(outputs, source.rows * self.outputs)
        cdef bint finite
        if source.rows == 0:
            return True
        cdef Scope scope = Scope(inference_threads(&self.network, source.rows, threads), False)
        try:
            scope.open(&self.scratch)
            with nogil:
                finite = inference.compute_rows(
                    &scope.call, &self.network, &source, &self.output_scaling, written
                )
            return finite
        finally:
            scope.close()

    def learn_rows(self, samples, objective, double rate, double momentum, errors, updates, form):
        cdef Samples rows = self.read_samples(samples)
        cdef Objective wanted = as_objective(objective)
        cdef real* published = reals_of(errors, self.network.trace_size)
        cdef real* written = reals_of(updates, self.network.size)
        cdef Pace pace = as_pace(rate, momentum)
        cdef Form forced = FORMS[form]
        cdef Scope scope = Scope(1, True)
        cdef double loss
        try:
            scope.open(&self.scratch)
            with nogil:
                loss = per_sample.learn_rows(
                    &scope.call, &self.network, &rows, &wanted, pace, published, written, forced
                )
                loss = self.unless_diverged(loss, written, 1)
            return loss
        finally:
            scope.close()

    def learn_batches(self, samples, objective, rule, int64_t earlier, memory, intp threads):
        cdef Samples rows = self.read_samples(samples)
        cdef Objective wanted = as_objective(objective)
        cdef Rule settings = as_rule(rule, rows.count)
        cdef intp arrays = arrays_remembered(settings.optimizer)
        cdef real* remembered = reals_of(memory, max(1, arrays) * self.network.size)
        cdef Totals totals = Totals(0, earlier, 0, 0)
        cdef Scope scope = Scope(
            batch_threads(&self.network, settings.batch_size, rows.count, threads), True
        )
        try:
            scope.open(&self.scratch)
            with nogil:
                batches.learn_batches(
                    &scope.call, &self.network, &rows, &wanted, &settings, remembered, &totals
                )
                totals.loss = self.unless_diverged(totals.loss, remembered, arrays)
            return totals.loss, totals.steps, totals.mean_losses, totals.penalties
        finally:
            scope.close()

    def gradient(self, samples, objective, gradient, intp threads):
        cdef Samples rows = self.read_samples(samples)
        cdef Objective wanted = as_objective(objective)
        cdef intp i, size = 0 if gradient is None else self.network.size
        cdef real* summed = NULL if gradient is None else reals_of(gradient, size)
        cdef Scope scope = Scope(
            batch_threads(&self.network, rows.count, rows.count, threads), False
        )
        cdef double loss
        try:
            scope.open(&self.scratch)
            with nogil:
                loss = batches.sum_errors(&scope.call, &self.network, &rows, &wanted, summed)
                for i in range(size):
                    summed[i] = 0 - summed[i]
            return loss if size == 0 or all_finite(summed, size) else NAN
        finally:
            scope.close()

    def input_jacobians(self, inputs, results):
        cdef Source source = as_source(inputs, self.inputs, self.input_scaling)
        cdef real* written = reals_of(results, source.rows * self.outputs * self.inputs)
        cdef Scope scope = Scope(1, False)
        if source.rows == 0:
            return
        try:
            scope.open(&self.scratch)
            with nogil:
                jacobians.input_jacobians(&scope.call, &self.network, &source, written)
        finally:
            scope.close()

    def linearize(self, samples, objective, jacobian, residuals):
        cdef Samples rows = self.read_samples(samples)
        cdef Objective wanted = as_objective(objective)
        cdef intp count = rows.count * self.outputs
        cdef intp parameters = public_size(&self.network)
        cdef double* matrix = <double*>data_of(jacobian, cnp.NPY_FLOAT64, count * parameters)
        cdef double* vector = <double*>data_of(residuals, cnp.NPY_FLOAT64, count)
        cdef Scope scope = Scope(1, False)
        cdef bint good
        try:
            scope.open(&self.scratch)
            with nogil:
                good = jacobians.linearize(
                    &scope.call, &self.network, &rows, &wanted, matrix, vector
                )
            return good
        finally:
            scope.close()
