# The Python side of a long call: what must be set up before the GIL goes, and undone after.

@cython.final
@cython.internal
cdef class CallScope:
    """The extent of a long call: its helper threads, scratch and floating-point mode."""

    cdef Call call
    cdef Arena* kept  # the engine's scratch
    cdef object model
    cdef list helpers, raised

    def __cinit__(self, model, intp useful_threads, bint flush_to_zero):
        # Finding the limit takes a while, so small calls do not ask for it.
        cdef intp limit = model.threads() if useful_threads > 1 else 1
        self.call.threads = max(1, min(useful_threads, limit))
        self.model, self.call.model = model, <void*>model
        self.call.callers_mode = float_mode()
        self.call.mode = self.call.callers_mode | (FLUSH_TO_ZERO if flush_to_zero else 0)
        self.helpers, self.raised = [], []
        self.call.raised, self.call.caller = <void*>self.raised, PyThread_get_thread_ident()

    def __dealloc__(self):
        release(&self.call.arena)

    def help(self):
        with nogil:
            run_helper(&self.call)

    cdef int open(self, Arena* kept) except -1:
        self.kept = kept
        swap_pieces(&self.call.arena, kept)
        # No pool is kept: one would not survive a fork, and two callers would have to share it.
        for _ in range(self.call.threads - 1):
            helper = Thread(target=self.help, name="bpcore helper", daemon=True)
            try:
                helper.start()
            except RuntimeError:  # the system has no more threads; fewer give the same results
                break
            self.helpers.append(helper)
        self.call.threads = 1 + len(self.helpers)
        set_float_mode(self.call.mode)
        return 0

    cdef int close(self) except -1:
        set_float_mode(self.call.callers_mode)
        counter_store(&self.call.ended, 1)
        for helper in self.helpers:
            helper.join()
        swap_pieces(&self.call.arena, self.kept)
        if self.raised:
            raise self.raised.pop()
        return 0
