"""Build the plugin's kernels with Intel's compiler, beside stock Inductor's, and run their SPIR-V on the CPU.

Nothing here runs on an Intel GPU. Spills, barriers and load widths are read from the native code.
"""

import sys

if __name__ == "__main__":  # worker processes must not import torch's Triton
    from .check import main

    sys.exit(main())
