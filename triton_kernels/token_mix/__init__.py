"""The Triton kernels of token mixing. `mainloop` defines their shared matmul and its M, N and K axes."""
