from libc.stdint cimport int64_t, uint64_t


cdef extern from "runtime/system.h" nogil:
    int64_t counter_load(int64_t* counter)
    void counter_store(int64_t* counter, int64_t value)
    int64_t counter_add(int64_t* counter, int64_t value)  # returns the value before
    void spin_pause()
    void yield_core()

    const uint64_t FLUSH_TO_ZERO
    uint64_t float_mode()
    void set_float_mode(uint64_t mode)

    int vector_level()
    bint doubles_bfloat16_rate()


cdef extern from "runtime/system.h":
    void swap_pointers(void* shared, void* own)  # the addresses of two pointers of one type
