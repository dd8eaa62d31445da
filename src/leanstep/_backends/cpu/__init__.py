"""The `cpu` back end: explicit vector code through LLVM, run on torch's threads."""
