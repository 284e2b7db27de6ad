import gc
import os

if "PYTEST_XDIST_WORKER" in os.environ:  # teams of threads that share cores spin on each other
    os.environ.setdefault("OMP_NUM_THREADS", "1")
gc.set_threshold(50_000)  # as in a served model; it shortens the imports

import torch  # noqa: E402

if not torch.cuda.is_available() and "TRITON_INTERPRET" not in os.environ:
    os.environ["TRITON_INTERPRET"] = "1"  # before anything imports the Triton language
