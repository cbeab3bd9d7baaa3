# From Python objects to the kernels' structs. Whatever could take a kernel outside a buffer
# is checked here; the caller has already said what is wrong in the user's terms.

cdef dict ACTIVATIONS = {
    "identity": Activation.IDENTITY,
    "sigmoid": Activation.SIGMOID,
    "tanh": Activation.TANH,
    "exponential": Activation.EXPONENTIAL,
    "relu": Activation.RELU,
    "leaky_relu": Activation.LEAKY_RELU,
    "step": Activation.STEP,
    "prelu": Activation.PRELU,
    "maxout": Activation.MAXOUT,
    "softmax": Activation.SOFTMAX,
}
cdef dict LOSSES = {
    "squared": Loss.SQUARED,
    "absolute": Loss.ABSOLUTE,
    "huber": Loss.HUBER,
    "quantile": Loss.QUANTILE,
    "perceptron": Loss.PERCEPTRON,
    "poisson": Loss.POISSON,
    "sigmoid_entropy": Loss.SIGMOID_ENTROPY,
    "softmax_entropy": Loss.SOFTMAX_ENTROPY,
}
cdef dict OPTIMIZERS = {
    "momentum": Optimizer.MOMENTUM,
    "nesterov": Optimizer.NESTEROV,
    "adam": Optimizer.ADAM,
    "rprop": Optimizer.RPROP,
}
cdef dict FORMS = {
    "auto": Form.AUTO, "plain": Form.PLAIN, "one_pass": Form.ONE_PASS, "blocked": Form.BLOCKED
}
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


cdef Layer as_layer(object plan, object kernel, const Network* network) except *:
    cdef Layer layer
    layer.activation, layer.parameter = ACTIVATIONS[kernel[0]], kernel[1]
    layer.inputs, layer.neurons, layer.sums = plan.inputs, plan.neurons, plan.sums
    layer.by_neuron, layer.stride = plan.by_neuron, plan.stride
    layer.rows = layer.sums if layer.by_neuron else layer.inputs
    layer.columns = layer.inputs if layer.by_neuron else layer.sums
    layer.weights_at, layer.thresholds_at = plan.weights_at, plan.thresholds_at
    layer.slopes_at, layer.sums_at, layer.outputs_at = plan.slopes_at, plan.sums_at, plan.outputs_at
    require(
        0 < layer.inputs and 0 < layer.neurons <= layer.sums
        and padded(layer.columns) <= layer.stride
        and 0 <= layer.weights_at == layer.thresholds_at - layer.rows * layer.stride
        and layer.thresholds_at + padded(layer.sums) <= layer.slopes_at
        and layer.slopes_at + padded(layer.neurons) <= network.size
        and 0 <= layer.sums_at <= layer.outputs_at - padded(layer.sums)
        and layer.outputs_at + padded(layer.neurons) <= network.trace_size,
        "a layer that does not fit its buffers",
    )
    return layer


cdef Scaling as_scaling(object scaling, intp width, list owned) except *:
    if scaling is None:
        return Scaling(NULL, NULL, NULL)
    owned.append(1 / scaling.scale)
    return Scaling(
        <double*>data_of(scaling.mean, cnp.NPY_FLOAT64, width, False),
        <double*>data_of(owned[len(owned) - 1], cnp.NPY_FLOAT64, width, False),
        <double*>data_of(scaling.scale, cnp.NPY_FLOAT64, width, False),
    )


cdef Objective as_objective(object objective) except *:
    kind, parameter, low, high = objective
    return Objective(LOSSES[kind], parameter, low, high)


cdef Pace as_pace(double rate, double momentum) noexcept:
    return Pace(<real>(rate * momentum), <real>(rate * (1 - momentum)))


cdef Rule as_rule(object given, intp samples) except *:
    cdef Rule rule = Rule(
        OPTIMIZERS[given.kind], min(given.batch_size, <object>samples), given.rate, given.momentum,
        given.beta2, given.epsilon, given.l2, given.weight_decay, given.dropout, given.seed,
        given.scikit_learn,
    )
    require(rule.batch_size > 0 and 0 <= rule.dropout < 1, "a rule that is out of range")
    if rule.momentum == 0 and rule.optimizer <= Optimizer.NESTEROV:
        rule.optimizer = Optimizer.DESCENT
    return rule


cdef bint describe_array(Source* source, cnp.ndarray array, Scaling scaling) noexcept:
    """Describe a matrix, or a vector as one row; False unless it holds real numbers."""
    cdef int type = cnp.PyArray_TYPE(array), last = cnp.PyArray_NDIM(array) - 1
    cdef intp size = cnp.PyArray_ITEMSIZE(array)
    cdef int log_size = (size > 1) + (size > 2) + (size > 4)
    if type == cnp.NPY_FLOAT64:
        source.element = Element.FLOAT64
    elif type == cnp.NPY_FLOAT32:
        source.element = Element.FLOAT32
    elif cnp.PyTypeNum_ISFLOAT(type):
        source.element = Element.FLOAT16 if size == 2 else Element.LONG_DOUBLE
    elif type == cnp.NPY_BOOL:
        source.element = Element.BOOLEAN
    elif cnp.PyTypeNum_ISSIGNED(type):
        source.element = <Element>(<int>Element.INT8 + log_size)
    elif cnp.PyTypeNum_ISUNSIGNED(type):
        source.element = <Element>(<int>Element.UINT8 + log_size)
    else:
        return False
    source.data, source.element_bytes = cnp.PyArray_BYTES(array), size
    source.swapped = cnp.PyArray_ISBYTESWAPPED(array)
    source.rows = cnp.PyArray_DIM(array, 0) if last else 1
    source.row_bytes = cnp.PyArray_STRIDE(array, 0) if last else 0
    source.columns = cnp.PyArray_DIM(array, last)
    source.column_bytes = cnp.PyArray_STRIDE(array, last)
    source.scaling, source.starts, source.indices = scaling, NULL, NULL
    return True


cdef Source as_source(object matrix, intp width, Scaling scaling) except *:
    cdef Source source
    if cnp.PyArray_Check(matrix):
        require(
            cnp.PyArray_NDIM(matrix) == 2 and describe_array(&source, matrix, scaling),
            "data that is no real matrix",
        )
    else:
        memset(&source, 0, sizeof(Source))
        source.rows, source.columns = matrix.shape
        source.scaling = scaling
        source.starts = <intp*>data_of(matrix.starts, cnp.NPY_INTP, source.rows + 1, False)
        entries = source.starts[source.rows]
        source.indices = <intp*>data_of(matrix.columns, cnp.NPY_INTP, entries, False)
        source.data = <char*>data_of(matrix.values, cnp.NPY_FLOAT64, entries, False)
    require(source.columns == width, "a matrix of the wrong width")
    return source


cdef Samples as_samples(
    object given, const Network* network, Scaling input_scaling, Scaling output_scaling
) except *:
    cdef Samples samples
    inputs, targets, labels, weights, order, _ = given
    memset(&samples, 0, sizeof(Samples))
    samples.inputs = as_source(inputs, network.layers[0].inputs, input_scaling)
    cdef intp rows = samples.inputs.rows
    if labels is None:
        samples.targets = as_source(targets, last_layer(network).neurons, output_scaling)
        require(samples.targets.rows == rows, "unequal numbers of rows")
    else:
        samples.labels = <intp*>data_of(labels, cnp.NPY_INTP, rows, False)
    if weights is not None:
        samples.weights = <double*>data_of(weights, cnp.NPY_FLOAT64, rows, False)
    samples.count = rows if order is None else len(order)
    if order is not None:
        samples.order = <intp*>data_of(order, cnp.NPY_INTP, samples.count, False)
    require(samples.count > 0, "no rows")
    return samples


cdef bint read_row(object row, intp width, const Scaling* scaling, real* target) except -1:
    """Read a vector, or a list of plain numbers; False for anything else or a wrong length."""
    cdef Source source
    cdef intp i = 0
    store(target + last_vector(width), splat(0))
    if cnp.PyArray_CheckExact(row):
        if cnp.PyArray_NDIM(row) != 1 or not describe_array(&source, row, scaling[0]):
            return False
        if source.columns == width:
            gather(&source, &i, Matrix(target, 1, width, 0))
        return source.columns == width
    if type(row) is not list and type(row) is not tuple or len(row) != width:
        return False
    for i in range(width):
        value = row[i]
        if not (isinstance(value, float) or type(value) is int and -2**62 < value < 2**62):
            return False
        target[i] = scaled(scaling, i, value)
    return True
