# Many rows at a time: inference, gradients, mini-batch learning and Jacobians.
