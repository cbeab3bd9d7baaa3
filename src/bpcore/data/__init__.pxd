# Reading the user's rows, targets and sample weights.
