# What a long call has besides its arguments: scratch memory, helper threads, and an ear for
# Ctrl-C.
#
# The caller runs the algorithm, and hands out the parts of each parallel stretch. Any thread
# may claim any part, and the caller waits only for parts that were claimed. So a helper that
# the system has put to sleep delays nobody, and more threads than cores do no harm.

from cpython.exc cimport PyErr_CheckSignals
from cpython.time cimport monotonic
from libc.stdint cimport int64_t, uint64_t

from bpcore.arena cimport Arena
from bpcore.system cimport (
    counter_add, counter_load, counter_store, float_mode, relax, set_float_mode, yield_core,
)
from bpcore.vector cimport intp, outlined


cdef extern from "Python.h" nogil:
    unsigned long PyThread_get_thread_ident()


ctypedef void (*Task)(void* job, intp part) noexcept nogil

cdef enum:
    # A few microseconds of waiting, after which the core is offered to other threads.
    SPINS = 200
    # Multiply-adds between looks at the clock: at most a few milliseconds.
    WORK_BETWEEN_LOOKS = 1 << 18
    MILLISECONDS_BETWEEN_SIGNALS = 40


cdef struct Call:
    Arena arena
    intp threads
    uint64_t callers_mode, mode  # of floating point
    Task task
    void* job
    int64_t unclaimed, unfinished, ended
    int64_t abandoned  # set for bad data, or when a signal handler raises
    void* raised  # a list, for that exception
    unsigned long caller  # the thread
    intp work
    double next_signal_check


cdef inline bint try_a_part(Call* call) noexcept nogil:
    if counter_load(&call.unclaimed) <= 0:
        return False
    cdef int64_t ticket = counter_add(&call.unclaimed, -1)
    if ticket > 0:
        call.task(call.job, call.threads - ticket)
        counter_add(&call.unfinished, -1)
    return ticket > 0


cdef inline int wait(int spins) noexcept nogil:
    if spins >= SPINS:
        yield_core()
        return spins
    relax()
    return spins + 1


cdef inline void help_until_ended(Call* call) noexcept nogil:
    cdef uint64_t own_mode = float_mode()
    cdef int spins = 0
    set_float_mode(call.mode)
    while not counter_load(&call.ended):
        spins = 0 if try_a_part(call) else wait(spins)
    set_float_mode(own_mode)


cdef inline void share(Call* call, Task task, void* job) noexcept nogil:
    """Run `task` once for each of the call's threads, and return when all are done."""
    cdef int spins = 0
    if call.threads > 1:
        call.task, call.job = task, job
        counter_store(&call.unfinished, call.threads - 1)
        counter_store(&call.unclaimed, call.threads - 1)
    task(job, 0)
    while counter_load(&call.unfinished):
        if not try_a_part(call):
            spins = wait(spins)


cdef inline outlined check_signals(Call* call) noexcept nogil:
    cdef double now = monotonic()
    if now < call.next_signal_check:
        return
    if call.next_signal_check:  # a short call never takes the GIL
        set_float_mode(call.callers_mode)
        with gil:
            try:
                PyErr_CheckSignals()
            except BaseException as error:
                (<list>call.raised).append(error)
                counter_store(&call.abandoned, 1)
        set_float_mode(call.mode)
    call.next_signal_check = now + MILLISECONDS_BETWEEN_SIGNALS / 1e3


cdef inline void listen(Call* call, intp work) noexcept nogil:
    """Count the caller's work, and now and then let Python handle signals."""
    call.work += work
    if call.work >= WORK_BETWEEN_LOOKS:
        call.work = 0
        check_signals(call)


cdef inline bint is_abandoned(Call* call, intp work) noexcept nogil:
    """Whether to stop before this much work. Any of the call's threads may ask."""
    if work >= WORK_BETWEEN_LOOKS and PyThread_get_thread_ident() == call.caller:
        check_signals(call)
    return counter_load(&call.abandoned) != 0
