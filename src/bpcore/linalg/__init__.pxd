# Products of matrices and vectors. They know nothing of networks.
