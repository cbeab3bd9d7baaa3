# Scratch memory for one call. Each piece is an allocation of its own, so that AddressSanitizer
# sees where it ends.
#
# Fresh pages cost as much as a short epoch does, so an engine keeps the arena of its last call.
# The next call usually asks for the same pieces in the same order, and gets them again.

from libc.stdlib cimport calloc, free, malloc
from libc.string cimport memset

from bpcore.runtime.system cimport swap_pointers
from bpcore.simd.vector cimport LANES, intp, real


cdef struct Piece:
    Piece* next
    size_t size


cdef struct Arena:
    Piece* first
    Piece* last_used  # NULL before the first


cdef inline void free_from(Piece** link) noexcept nogil:
    cdef Piece* piece
    while link[0] != NULL:
        piece = link[0]
        link[0] = piece.next
        free(piece)


cdef inline void* next_piece(Arena* arena, size_t size, bint starts_clean) except NULL nogil:
    cdef Piece** link = &arena.first if arena.last_used == NULL else &arena.last_used.next
    cdef size_t whole = sizeof(Piece) + 64 + size
    if link[0] == NULL or link[0].size != size:
        free_from(link)
        link[0] = <Piece*>(calloc(whole, 1) if starts_clean else malloc(whole))
        if link[0] == NULL:
            with gil:
                raise MemoryError(f"could not allocate {size} bytes of scratch memory")
        link[0][0] = Piece(NULL, size)
    arena.last_used = link[0]
    cdef char* start = <char*>(link[0] + 1)
    return start + 64 - <size_t>start % 64


cdef inline void* allocate_piece(Arena* arena, size_t size) except NULL nogil:
    return next_piece(arena, size, True)


cdef inline void* reserve(Arena* arena, size_t size) except NULL nogil:
    """Return room of which little will be used, and which must not cost the time to clear it."""
    return next_piece(arena, size, False)


cdef inline void* allocate_zeroed(Arena* arena, size_t size) except NULL nogil:
    """Return zeroed memory."""
    return memset(allocate_piece(arena, size), 0, size)


cdef inline real* allocate(Arena* arena, intp count) except NULL nogil:
    """Return room for `count` reals from a cache line on, and for a vector to run past them."""
    return <real*>allocate_piece(arena, (count + LANES) * sizeof(real))


cdef inline void release(Arena* arena) noexcept nogil:
    free_from(&arena.first)
    arena.last_used = NULL


cdef inline void swap_pieces(Arena* arena, Arena* kept) noexcept:
    """Borrow the pieces that an engine has kept, or give them back. Only one of several callers
    gets them."""
    swap_pointers(&kept.first, &arena.first)
