"""Active learning by expected gain in a proper score (BEMPS), for scikit-learn and modAL."""

import lazy_loader

from modal_bemps.adapters.modal_patch import patch_modal

# The public names are in __init__.pyi. Each is imported on first use, since torch takes seconds.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

patch_modal()
