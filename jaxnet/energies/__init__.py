"""Energy functions, which map neuron outputs to a penalized objective for each problem family."""
