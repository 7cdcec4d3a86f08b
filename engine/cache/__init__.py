"""Block bookkeeping: plain Python with no tensors, no Ray and no clock."""
