"""The decoder on a GPU: cuBLAS for the matrices, and Triton for all between them."""
