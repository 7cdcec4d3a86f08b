import torch

# The models are tiny, and torch's idle threads would spin on the cores that the other processes need.
torch.set_num_threads(1)
