"""Plain kernels of models, on which compilers are compared and ours is tested.

They stay as they are while the operators' kernels are tuned, so that a change in their machine code
is the compiler's. Each `main` compares its kernel with torch.
"""
