# The derivatives of one sample's outputs by its inputs, without the set-up of a chunk of rows.

from libc.string cimport memset

from bpcore.data.source cimport Scaling
from bpcore.model.activations cimport differentiate
from bpcore.model.dense cimport back_propagate
from bpcore.model.network cimport Layer, Network, last_layer, signals_in_trace
from bpcore.model.signals cimport Signals
from bpcore.simd.vector cimport intp, padded, real


cdef inline void differentiate_sample(
    const Network* network, intp output, real* trace, real* errors, real* input_errors
) noexcept nogil:
    """Pass one output's derivative down from a computed trace. `input_errors` is padded."""
    cdef const Layer* layer = last_layer(network)
    cdef Signals signals
    cdef intp index
    memset(errors + layer.outputs_at, 0, padded(layer.neurons) * sizeof(real))
    errors[layer.outputs_at + output] = 1
    for index in range(network.depth - 1, -1, -1):
        layer = &network.layers[index]
        signals = signals_in_trace(layer, trace, errors)
        differentiate(&layer.activation, &signals)
        back_propagate(
            network, layer, signals.deltas,
            input_errors if index == 0 else errors + (layer - 1).outputs_at,
        )


cdef inline void write_in_users_units(
    const real* derivatives, intp inputs, const Scaling* input_scaling, double output_scale,
    real* target,
) noexcept nogil:
    cdef intp i
    if input_scaling.mean == NULL:
        for i in range(inputs):
            target[i] = <real>(derivatives[i] * output_scale)
    else:
        for i in range(inputs):
            target[i] = <real>(derivatives[i] * input_scaling.inverse[i] * output_scale)
