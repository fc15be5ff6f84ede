"""transformers' `Trainer` and its subclasses in any layout, with the numbers of one process.

Importing this has transformers and Accelerate take a job for one process, so import it before
making the training arguments.
"""

from isotrain.integrations.transformers import one_process
from isotrain.integrations.transformers.trainer import parallel

__all__ = ["parallel"]

one_process.install()
