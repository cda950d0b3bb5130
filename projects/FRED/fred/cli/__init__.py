"""The `fred` command: argument parsing and terminal output."""

import warnings

# fvcore and Detectron2 call `torch.jit.script` on import, so this filter must precede that import.
warnings.filterwarnings("ignore", r"`torch\.jit\.script` is ", FutureWarning)
