"""Turns the compiler's kernels into machine code through LLVM, and launches them without Python.

`schedule` picks a kernel's vector width and loop order. `loops` writes it as LLVM's text, with the help of `access`,
`instructions` and `maths`. `jit` compiles the text, `cache` keeps the code, and `walker` runs tables of launches.
`products` sends each matrix product either to BLAS or to a kernel from `gemm` or `panels`.
"""
