# Checked access to NumPy's memory. Whatever could take the core outside a buffer is refused in
# this folder; the caller has already said what is wrong in the user's terms.

cdef int REAL_TYPE = cnp.NPY_FLOAT32 if sizeof(real) == 4 else cnp.NPY_FLOAT64


cdef int require(bint condition, str what) except -1:
    if not condition:
        raise ValueError(f"bpcore was given {what}")
    return 0


cdef void* data_of(object array, int type, intp least, bint written=True) except NULL:
    """Return the memory of a contiguous array of at least `least` elements of this type."""
    require(
        cnp.PyArray_Check(array)
        and cnp.PyArray_EquivTypenums(cnp.PyArray_TYPE(array), type)
        and cnp.PyArray_ISCARRAY_RO(array)
        and (cnp.PyArray_ISWRITEABLE(array) or not written)
        and cnp.PyArray_SIZE(array) >= least,
        "a buffer of the wrong type or size",
    )
    return cnp.PyArray_DATA(array)


cdef real* reals_of(object array, intp least) except NULL:
    return <real*>data_of(array, REAL_TYPE, least)
