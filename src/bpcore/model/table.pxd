# How the tables of activations, losses and optimisers select a row.
#
# Each table is one inlined function, with a branch for each part:
#     if selects(selector, "sigmoid"): …
#     elif selects(selector, "tanh"): …
# It is run once with a name, to learn that part's properties and its row number. After that it
# is run with the number, and compiles to a plain switch with the formulas inlined. The numbers
# never leave the process, so rows can be added anywhere.

from libc.string cimport strcmp


cdef struct Selector:
    const char* name  # NULL to select by number
    int wanted  # 0 while no row has that name
    int current


cdef inline Selector by_name(const char* name) noexcept nogil:
    return Selector(name, 0, 0)


cdef inline Selector by_number(int number) noexcept nogil:
    return Selector(NULL, number, 0)


cdef inline bint selects(Selector* selector, const char* name) noexcept nogil:
    selector.current += 1
    if selector.name != NULL and strcmp(selector.name, name) == 0:
        selector.wanted = selector.current
    return selector.wanted == selector.current
