"""From a program and a plan to kernels and their launches."""
