# Learning one sample at a time. Start with backpropagation.pxd.
