"""Every operation in plain PyTorch, on any torch device. Other back ends are held to it."""
