# A network and its parts: layers, activations, losses and dropout.
