# The Python side of a long call: what must be set up before the GIL goes, and undone after.

@cython.final
@cython.internal
cdef class Scope:
    """The extent of a long call: its helper threads, scratch and floating-point mode."""

    cdef Call call
    cdef Arena* kept  # the engine's scratch
    cdef list helpers, raised

    def __cinit__(self, intp threads, bint flush_to_zero):
        self.call.threads = threads
        self.call.callers_mode = float_mode()
        self.call.mode = self.call.callers_mode | (FLUSH_TO_ZERO if flush_to_zero else 0)
        self.helpers, self.raised = [], []
        self.call.raised, self.call.caller = <void*>self.raised, PyThread_get_thread_ident()

    def __dealloc__(self):
        release(&self.call.arena)

    def help(self):
        with nogil:
            help_until_ended(&self.call)

    cdef int open(self, Arena* kept) except -1:
        self.kept = kept
        # The GIL is held, so only one of several callers gets the engine's scratch.
        self.call.arena.first, kept.first = kept.first, NULL
        # No pool is kept: one would not survive a fork, and two callers would have to share it.
        for _ in range(self.call.threads - 1):
            helper = Thread(target=self.help, name="bpcore helper", daemon=True)
            helper.start()
            self.helpers.append(helper)
        set_float_mode(self.call.mode)
        return 0

    cdef int close(self) except -1:
        set_float_mode(self.call.callers_mode)
        counter_store(&self.call.ended, 1)
        for helper in self.helpers:
            helper.join()
        self.call.arena.first, self.kept.first = self.kept.first, self.call.arena.first
        if self.raised:
            raise self.raised.pop()
        return 0
