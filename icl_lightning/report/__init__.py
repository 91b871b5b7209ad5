"""Results as tables and figures."""

import lazy_loader

# The package exports this one as a toolbox, and looks it up here.
__getattr__, _, _ = lazy_loader.attach(__name__, ["figures"])
