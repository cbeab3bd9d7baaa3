# Scratch memory that belongs to one call. Each piece is an allocation of its own, so that
# AddressSanitizer sees where it ends.

from libc.stdlib cimport calloc, free

from bpcore.vector cimport LANES, intp, real


cdef struct Arena:
    void* newest  # each piece starts with a pointer to the one before


cdef inline void* take_bytes(Arena* arena, size_t size) except NULL nogil:
    """Return zeroed memory that starts on a cache line."""
    cdef char* piece = <char*>calloc(size + 64, 1)
    if piece == NULL:
        with gil:
            raise MemoryError(f"could not allocate {size} bytes of scratch memory")
    (<void**>piece)[0] = arena.newest
    arena.newest = piece
    return piece + 64 - <size_t>piece % 64


cdef inline real* take(Arena* arena, intp count) except NULL nogil:
    """Return `count` zeros, and room for a vector to run past them."""
    return <real*>take_bytes(arena, (count + LANES) * sizeof(real))


cdef inline void release(Arena* arena) noexcept nogil:
    cdef void* piece
    while arena.newest != NULL:
        piece = arena.newest
        arena.newest = (<void**>piece)[0]
        free(piece)
