"""The CPU fast path: vector code generated with LLVM for the host, and run on a pool of threads."""
