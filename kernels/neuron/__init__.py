"""AWS Neuron through torch-xla: every step and cache operation is a graph of fixed shapes, compiled at start-up."""
