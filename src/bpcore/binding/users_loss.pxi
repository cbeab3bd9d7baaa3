# A user's own loss, called from the middle of a pass.

@cython.final
@cython.internal
cdef class UsersLoss:
    """The context of one call. It keeps any exception until the core has returned."""

    cdef object evaluate, error
    cdef intp columns  # of the targets
    cdef bint by_output

    cdef int fill(self, const Signals* s, const real* targets, real* losses) except -1:
        cdef intp i, count = s.rows * s.stride
        outputs = array_copy(s.outputs, s.rows, s.stride)
        values, slopes = self.evaluate(
            outputs, array_copy(targets, s.rows, self.columns), self.by_output
        )
        values, slopes = as_reals(values), as_reals(slopes)
        cdef const real* derivatives = <real*>data_of(slopes, REAL_TYPE, count, False)
        cdef const real* given = <real*>data_of(values, REAL_TYPE, s.rows, False)
        for i in range(count):
            s.errors[i] = -derivatives[i]
        if cnp.PyArray_SIZE(values) == count:
            memcpy(losses, given, count * sizeof(real))
        else:  # a loss for each row
            memset(losses, 0, count * sizeof(real))
            for i in range(s.rows):
                losses[i * s.stride] = given[i]
        return 0


cdef object array_copy(const real* values, intp rows, intp columns):
    cdef cnp.npy_intp[2] shape = [rows, columns]
    array = cnp.PyArray_SimpleNew(2, shape, REAL_TYPE)
    memcpy(cnp.PyArray_DATA(array), values, rows * columns * sizeof(real))
    return array


cdef object as_reals(object array):
    return cnp.PyArray_FROM_OTF(array, REAL_TYPE, cnp.NPY_ARRAY_IN_ARRAY | cnp.NPY_ARRAY_FORCECAST)


cdef void call_users_loss(
    void* context, const Signals* signals, const real* targets, real* losses
) noexcept with gil:
    cdef UsersLoss loss = <UsersLoss>context
    cdef uint64_t mode = float_mode()
    cdef intp i
    set_float_mode(mode & ~FLUSH_TO_ZERO)
    try:
        if loss.error is None:
            loss.fill(signals, targets, losses)
    except BaseException as error:
        loss.error = error
    set_float_mode(mode)
    if loss.error is not None:
        for i in range(signals.rows * signals.stride):
            losses[i] = signals.errors[i] = NAN


cdef UsersLoss attach_users_loss(Objective* objective, object given, intp columns):
    """Return None for a built-in loss. The caller keeps the result until `raise_its_error`."""
    if objective.callback == NULL:
        return None
    cdef UsersLoss loss = UsersLoss.__new__(UsersLoss)
    loss.evaluate, loss.columns = given.loss.evaluate, columns
    loss.by_output, objective.context = objective.weights_by_output, <void*>loss
    return loss


cdef inline int raise_its_error(UsersLoss loss) except -1:
    if loss is not None and loss.error is not None:
        error, loss.error = loss.error, None
        raise error
    return 0
