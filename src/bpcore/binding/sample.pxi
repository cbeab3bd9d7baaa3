# What a call on one sample needs: scratch memory, the thread's trace, and the GIL let go.

cdef extern from "Python.h" nogil:
    PyThreadState* PyEval_SaveThread()
    void PyEval_RestoreThread(PyThreadState* state)

cdef enum:
    # A sample through fewer parameters than this is over in microseconds, and keeps the GIL.
    BRIEF_PARAMETERS = 1 << 15


cdef struct Scratch:
    real* x
    real* target
    real* losses
    real* trace
    real* errors
    Arena arena


cdef int borrow_scratch(Scratch* scratch, const Network* network, Arena* kept) except -1:
    cdef intp inputs = padded(network.layers[0].inputs)
    cdef intp outputs = padded(last_layer(network).neurons)
    scratch.arena = Arena(NULL, NULL)
    swap_pieces(&scratch.arena, kept)
    scratch.trace = allocate(&scratch.arena, 2 * network.trace_size + inputs + 2 * outputs)
    scratch.errors = scratch.trace + network.trace_size
    scratch.x = scratch.errors + network.trace_size
    scratch.target = scratch.x + inputs
    scratch.losses = scratch.target + outputs
    return 0


cdef inline void return_scratch(Scratch* scratch, Arena* kept) noexcept:
    swap_pieces(&scratch.arena, kept)
    release(&scratch.arena)  # what another thread had put there meanwhile


cdef inline PyThreadState* release_gil(const Network* network) noexcept:
    return NULL if network.size < BRIEF_PARAMETERS else PyEval_SaveThread()


cdef inline void restore_gil(PyThreadState* released) noexcept:
    if released != NULL:
        PyEval_RestoreThread(released)


@cython.final
@cython.internal
@cython.no_gc
cdef class Trace:
    """The sums and outputs of one thread's last sample. No other thread writes them."""

    cdef unsigned long thread
    cdef real* values
    cdef char* filled  # a flag for each layer
    cdef tuple arrays


cdef Trace trace_of_this_thread(object model, const Network* network):
    cdef Trace trace = Trace.__new__(Trace)
    trace.thread = PyThread_get_thread_ident()
    values, filled = model.trace(trace.thread)
    trace.values = reals_of(values, network.trace_size)
    trace.filled = <char*>data_of(filled, cnp.NPY_BOOL, network.depth)
    trace.arrays = values, filled
    return trace
