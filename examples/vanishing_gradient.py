"""In ten sigmoid layers the gradient dies on its way down. With ReLU it arrives."""

import numpy as np
from matplotlib import pyplot
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import bpnet

pixels, labels = load_digits(return_X_y=True)
x, test_x, y, test_y = train_test_split(pixels / 16, labels, random_state=0)
figure, (left, right) = pyplot.subplots(1, 2, figsize=(9, 3.5), layout="constrained")
for name, function in (("sigmoid", bpnet.SigmoidFunction(1)), ("ReLU", bpnet.ReluFunction())):
    network = bpnet.ActivationNetwork(
        function, 64, *[32] * 9, 10, output_function=bpnet.SoftmaxFunction(), seed=0
    )
    norms = bpnet.layer_gradients(network, x, y) / len(x)
    history = bpnet.train(bpnet.GradientDescentLearning(network, 0.005), x, y, epochs=40, seed=0)
    accuracy = np.mean(network.compute(test_x).argmax(axis=1) == test_y)
    print(f"{name}: gradient by layer {' '.join(f'{norm:.0e}' for norm in norms)}")
    print(f"{name}: test accuracy {accuracy:.0%}")
    left.semilogy(range(1, 11), norms, "o-", label=name)
    right.plot(history.errors, label=name)
left.set(xlabel="layer", ylabel="norm of the gradient, before training")
right.set(xlabel="epoch", ylabel="mean cross-entropy")
left.legend()
figure.savefig("vanishing_gradient.png")
print("wrote vanishing_gradient.png")
