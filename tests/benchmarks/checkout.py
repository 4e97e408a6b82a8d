"""Imports the engine of a second checkout into this process, for `--against`."""

import importlib
import sys
from pathlib import Path
from types import ModuleType


def import_engine(checkout: Path) -> ModuleType:
    """Return the `engine` package of `checkout`, which shares no module with `import engine`.

    Its modules are not left in `sys.modules`, so its lazy public names are resolved here.
    """
    if not (checkout / "engine" / "__init__.py").is_file():
        raise FileNotFoundError(f"{checkout} has no engine/__init__.py")
    original_modules = _pop_engine_modules()
    sys.path.insert(0, str(checkout.resolve()))
    try:
        package = importlib.import_module("engine")
        vars(package).update({name: getattr(package, name) for name in package.__all__})
        return package
    finally:
        del sys.path[0]
        _pop_engine_modules()
        sys.modules.update(original_modules)


def _pop_engine_modules() -> dict[str, ModuleType]:
    names = [name for name in sys.modules if name.partition(".")[0] == "engine"]
    return {name: sys.modules.pop(name) for name in names}
